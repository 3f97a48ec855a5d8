"""A user's module that quantizes one model in each flow, and prints what plain torch says of the result."""

import textwrap

import pytest

from tests.project import report_of
from tests.worker.scripts import text_at, told

FLOWS = ["pt2e", "torchao", "eager", "fx"]
QUANTIZING = """
import copy, dataclasses, json, torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torchao.quantization import Int8WeightOnlyConfig, pt2e, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

FLOWS = ["pt2e", "torchao", "eager", "fx"]
OBSERVER = pt2e.MinMaxObserver  # A histogram is slow, and does not survive threads.
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.first = nn.Linear(8, 16)
        self.last = nn.Linear(16, 8)

    def forward(self, x):
        return self.finish(self.leave(self.last(self.first(self.enter(x)))))

    def finish(self, y):
        return y

def noise(count=2):
    return [torch.randn(4, 8) for _ in range(count)]

def feed(model, batches):
    return [model(batch) for batch in batches]

def quantize(flow, model, batches, feed=feed):
    model, example = copy.deepcopy(model).eval(), (torch.zeros(4, 8),)
    if flow == "torchao":
        quantize_(model, Int8WeightOnlyConfig())  # converts
        return model
    if flow == "pt2e":
        config = x86.get_default_x86_inductor_quantization_config()
        spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=OBSERVER)
        config = dataclasses.replace(config, input_activation=spec, output_activation=spec)
        exported = torch.export.export(model, example, dynamic_shapes=({0: torch.export.Dim.AUTO},))
        prepared = prepare_pt2e(exported.module(), x86.X86InductorQuantizer().set_global(config))
    elif flow == "fx":
        mapping = quantization.QConfigMapping().set_object_type(nn.Linear, quantization.default_qconfig)
        prepared = quantize_fx.prepare_fx(model, mapping, example)
    else:
        model.qconfig = quantization.default_qconfig
        prepared = quantization.prepare(model)
    feed(prepared, batches)
    convert = {"pt2e": convert_pt2e, "fx": quantize_fx.convert_fx, "eager": quantization.convert}[flow]
    return convert(prepared)  # converts

def flat(outputs):
    leaves = torch.utils._pytree.tree_leaves(outputs)
    floats = [each.flatten() for each in leaves if each.is_floating_point()]
    return torch.cat([*floats, torch.ones(0)]).double()

def check(flow, batches, feed=feed, model=None, wrapped=lambda model: model):
    model = (model or Net()).eval()
    quantized = wrapped(quantize(flow, model, batches, feed))
    want, got = (flat(feed(each, batches)).detach() for each in (model, quantized))
    print("oracle", json.dumps((20 * torch.log10(want.norm() / (want - got).norm())).item()))
"""


def write(project, body, name="quantize.py", beside="quantizing.py"):
    project.write(beside, QUANTIZING)
    return project.write(name, textwrap.dedent(body))


def runs_in(project, session):
    report = report_of(session)
    assert report.failure is None, f"{report.failure.message}\n{report.failure.traceback}\n{project.output}"
    return report.conversions


def assert_right(project, session, flows=FLOWS):
    """The figures are plain torch's, and the lines are the user's."""
    runs = runs_in(project, session)
    assert [run.flow for run in runs] == flows
    assert [run.output.sqnr_db for run in runs] == pytest.approx(told(project.output), abs=0.05)
    for run in runs:
        assert text_at(run.location).endswith("# converts")
        for name in ("first", "last"):
            assert text_at(run.layers_by_name()[name].definition).startswith(f"self.{name} = ")
    return runs
