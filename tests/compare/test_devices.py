"""A model on an accelerator, or under another default device, gets the figures that it gets on the CPU."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

import qdqlint.worker
from qdqlint.worker.compare.tensors import same_randomness
from tests.project import report_of

SCRIPT = """\
import copy, sys, torch
from torch import nn
from torch.ao import quantization as tq
from torchao.quantization import Int8WeightOnlyConfig, quantize_

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.last(self.first(x).relu() + {offset})

torch.manual_seed(0)
model, batches = Net().eval(), [torch.randn(16, 32) for _ in range(2)]
{steps}
"""
ON_DEVICE = "from accelerator import DEVICE"
ON_CPU = "DEVICE = 'cpu'"
PT2E = """
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(True))
prepared = prepare_pt2e(torch.export.export(model, (batches[0],)).module(), quantizer)
"""
FX = """
from torch.ao.quantization.quantize_fx import convert_fx as convert, prepare_fx

prepared = prepare_fx(model, tq.QConfigMapping().set_global(tq.default_qconfig), (batches[0],))
"""
EAGER = """
model = tq.QuantWrapper(nn.Sequential(model.first, model.last))
model.qconfig, convert = tq.default_qconfig, tq.convert
prepared = tq.prepare(model)
"""
CALIBRATION = """
prepared.to(DEVICE)
for batch in batches:
    prepared(batch.to(DEVICE))
"""


def figures(project, steps, offset="1"):
    project.write("accelerator.py", Path(__file__).with_name("accelerator.py").read_text())
    project.write("quantize.py", SCRIPT.format(steps=steps, offset=offset))
    report = report_of(project.analyze())
    assert report.failure is None, report.failure.traceback
    (run,) = report.conversions
    found = {
        "output": run.output.sqnr_db,
        "notes": len(run.notes),
        "noise": run.calibration and run.calibration.noise,
    }
    for layer in run.layers:
        found |= {layer.fqn: layer.local_sqnr_db, f"{layer.fqn} impact": layer.impact}
        found |= {f"{layer.fqn} {each.key}": each.output_sqnr_db for each in layer.candidates}
    assert [bool(layer.candidates) for layer in run.layers if layer.weight_bytes] == [True, True]
    return found


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(PT2E + "{}" + CALIBRATION + "convert_pt2e(prepared)", marks=pytest.mark.system),
        pytest.param(FX + "{}" + CALIBRATION + "convert(prepared.cpu())", marks=pytest.mark.system),
        "{}\nquantize_(model.to(DEVICE), Int8WeightOnlyConfig())\nmodel(batches[0].to(DEVICE))",
        EAGER + "{}" + CALIBRATION + "convert(prepared.cpu())",
    ],
    ids=["pt2e", "fx, converted on the CPU", "torchao", "eager, converted on the CPU"],
)
def test_a_model_on_an_accelerator(project, steps):
    on_device = figures(project, steps.format(ON_DEVICE))
    assert on_device == pytest.approx(figures(project, steps.format(ON_CPU)), abs=0.01)


def test_the_default_device_is_the_forwards_and_not_ours(project):
    steps = (
        "quantize_(model, Int8WeightOnlyConfig())\nmodel(batches[0])\n"
        "torch.set_default_device(DEFAULT := {!r})\nmodel(batches[1])"
    )
    offset = "float(torch.empty(0).device.type == globals().get('DEFAULT', 'cpu'))"
    under_meta = figures(project, steps.format("meta"), offset)
    assert under_meta == pytest.approx(figures(project, steps.format("cpu")), abs=0.01)


@pytest.mark.parametrize("default", ["dtype(torch.float64)", "dtype(torch.bfloat16)", "device('meta')"])
def test_the_observers_of_candidates_keep_the_standard_defaults(project, default):
    steps = FX + ON_CPU + CALIBRATION + "quantized = convert(prepared)\n"
    changed = figures(project, steps + f"torch.set_default_{default}")
    assert changed == pytest.approx(figures(project, steps), abs=0.01)


def test_every_tensor_that_we_make_names_its_device_and_float64_comes_from_one_place():
    factories = {f"torch.{each.__name__}" for each in _device_constructors()}
    assert "torch.zeros" in factories
    for path in Path(qdqlint.worker.__file__).parent.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
            if ast.unparse(call.func) in factories:
                assert "device" in {each.arg for each in call.keywords}, f"{path}:{call.lineno}"
        assert path.name == "devices.py" or not re.search(r"\.double\(|[(=]torch\.float64", text), path


def test_our_passes_draw_alike_on_every_accelerator_and_leave_its_generator_alone(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "default_generators", (generator,))
    drawn = []
    for _ in range(2):
        with same_randomness(0):
            drawn.append(torch.rand(1, generator=generator))
        drawn.append(torch.rand(1, generator=generator))
    assert drawn[0] == drawn[2]
    assert torch.cat(drawn[1::2]).equal(torch.rand(2, generator=torch.Generator().manual_seed(1)))
