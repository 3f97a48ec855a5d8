"""One small network, and each flow's way to quantize it. The scripts print their own figures."""

import textwrap

from tests.project import diagnostics_of, report_of

PRELUDE = """\
import copy, io, json, torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx, prepare_qat_fx
from torch.nn.utils import prune
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.pt2e import move_exported_model_to_eval, move_exported_model_to_train
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

torch.manual_seed(0)
seen, unseen = ([torch.randn(16, 12) for _ in range(2)] for _ in range(2))
qconfig, mapping = tq.get_default_qconfig("qnnpack"), tq.get_default_qconfig_mapping("qnnpack")
mapping.set_object_type(F.dropout, None)
torch.backends.quantized.engine = "qnnpack"

def quantizer():
    return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())

class Block(nn.Module):
    def __init__(self, reuses=False, slope=0.1):
        super().__init__()
        self.a, self.b, self.relu = nn.Linear(12, 12), nn.Linear(12, 12), nn.ReLU()
        self.last = None if reuses else nn.LeakyReLU(slope)
        for layer in (self.a, self.b):
            nn.init.orthogonal_(layer.weight, 1.4)

    def forward(self, x):
        return (self.last or self.relu)(self.b(self.relu(self.a(x))))

class Net(nn.Module):
    \"\"\"The block at `odd` is built with the `options`. Dropout and `gain` act outside the stubs.\"\"\"

    def __init__(self, odd=0, **options):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.blocks = nn.Sequential(*(Block(**(options if at == odd else {})) for at in range(3)))
        self.gain = nn.Parameter(torch.rand(12) + 0.5)

    def forward(self, x):
        x = self.dequant(self.blocks(self.quant(x))) * self.gain
        return F.dropout(x, 0.4, self.training)

def calibrate(prepared):
    with torch.no_grad():
        for x in seen:
            prepared(x)
    return prepared

def learn(model):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.05)
    for x in seen * 4:
        optimizer.zero_grad()
        model(x).sub(1).square().mean().backward()
        optimizer.step()

def saved(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

def eager(model, calibrate=calibrate):
    model = copy.deepcopy(model)
    model.qconfig = qconfig
    return tq.convert(calibrate(tq.prepare(model)))

def fx(model, calibrate=calibrate):
    return convert_fx(calibrate(prepare_fx(copy.deepcopy(model), mapping, (seen[0],))))

def pt2e(model, calibrate=calibrate):
    exported = torch.export.export(copy.deepcopy(model), (seen[0],)).module()
    return convert_pt2e(calibrate(prepare_pt2e(exported, quantizer())))

def torchao(model, calibrate=None):
    quantize_(model := copy.deepcopy(model), Int8WeightOnlyConfig())
    return model

@torch.no_grad()
def tell(model, quantized):
    want, got = (torch.cat([each(x) for x in unseen]).double() for each in (model.eval(), quantized))
    print("oracle", json.dumps((20 * torch.log10(want.norm() / (want - got).norm())).item()))

"""
FLOWS = ("eager", "fx", "pt2e", "torchao")


def analyze(project, body, **settings):
    """The session of a script that must not fail. Only outputs are compared, which takes least time."""
    project.write("quantize.py", PRELUDE + textwrap.dedent(body))
    session = project.analyze(**{"measures": ["weight"], **settings})
    failure = report_of(session).failure
    assert failure is None, f"{failure.message}\n{failure.traceback}"
    return session


def changes(session):
    """Each `model-changed`, as the text of its line, its cause and its layer."""
    lines = report_of(session).sources[session.target.script].split("\n")
    found = sorted((x for x in diagnostics_of(session) if x.code == "model-changed"), key=lambda x: x.line)
    return [(lines[x.line - 1].strip(), x.cause.kind, next(iter(x.layers), None)) for x in found]
