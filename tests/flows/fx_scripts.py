"""What the FX test scripts have in common."""

import textwrap

from tests.project import report_of

PRELUDE = """\
import copy, json, operator, warnings, torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import QConfigMapping, get_default_qconfig_mapping, quantize_fx
from torch.ao.quantization.fx.custom_config import ConvertCustomConfig, PrepareCustomConfig
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx, prepare_qat_fx

warnings.simplefilter("ignore")
torch.manual_seed(0)
torch.backends.quantized.engine = "qnnpack"
MIN_MAX = tq.QConfig(activation=tq.MinMaxObserver, weight=tq.default_weight_observer)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.act = nn.ReLU(inplace=True)
        self.body = nn.Conv2d(8, 8, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.mix = nn.Parameter(torch.randn(32, 128) / 11)
        self.drop = nn.Dropout(0.5)
        self.head = nn.Linear(32, 16)

    def forward(self, x):
        x = self.act(self.norm(self.stem(x)))
        x = F.relu(x + self.body(x))
        x = self.pool(x).flatten(1)
        return self.head(self.drop(F.linear(x, self.mix)))

images = [torch.randn(8, 3, 8, 8) for _ in range(2)]

def calibrated(model, mapping, batches=images, **options):
    prepared = prepare_fx(copy.deepcopy(model).eval(), mapping, (batches[0],), **options)
    for batch in batches:
        prepared(batch)
    return prepared

@torch.no_grad()
def sqnr(first, second, batches=images):
    want, got = (torch.cat([model(x).dequantize() for x in batches]).double() for model in (first, second))
    return (20 * torch.log10(want.norm() / (want - got).norm())).item()

def tell(value):
    print("oracle", json.dumps(value))

"""


def analyze(project, body, **settings):
    """The session of a script that must not fail."""
    project.write("quantize.py", PRELUDE + textwrap.dedent(body))
    session = project.analyze(**settings)
    failure = report_of(session).failure
    assert failure is None, f"{failure.message}\n{failure.traceback}\n{project.output}"
    return session


def runs_of(project, body, **settings):
    return report_of(analyze(project, body, **settings)).conversions
