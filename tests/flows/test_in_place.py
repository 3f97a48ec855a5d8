"""The adapter for libraries that work in place, with one that writes into the storage of its weights."""

import re

import pytest

from tests.project import report_of

LIBRARY = """
import torch
from torch import nn

class Marked(nn.Linear):
    pass

def round_(model, names, bits):
    for name in names:
        module = model.get_submodule(name)
        scale = module.weight.abs().max().item() / (2 ** (bits - 1) - 1)
        module.weight.data.div_(scale).round_()
        module.__class__, module.bits, module.scale = Marked, bits, scale
        module.register_forward_pre_hook(lambda module, args: (args[0] * module.scale,))
"""
FLOW = """
from qdqlint.report import QParams
from qdqlint.worker import flows
from qdqlint.worker.flows.in_place.entry_points import wrap_entry_point
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import ModuleOverride

class Rounder(InPlaceLibrary):
    flow = "rounder"

    def quantization(self, reference, counterpart):
        if hasattr(counterpart, "bits"):
            qparams = QParams(f"int{counterpart.bits}")
            return Quantization(qparams, lambda: counterpart.weight * counterpart.scale)

    def overrides(self, model, arguments, location):
        names = arguments["names"]
        return [ModuleOverride("name", key, location, lambda name, _, key=key: name == key) for key in names]

    def candidates(self, pair, layers, custom):
        return ()

flows.register("rounder", {"rounder": lambda library: wrap_entry_point(library, "round_", Rounder())})
"""
SCRIPT = """
import copy, torch
import rounder_flow
from rounder import round_
from torch import nn

def show(name, want, got):
    print(name, 20 * torch.log10(want.norm() / (want - got).norm()).item())

model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)), torch.randn(8, WIDTH)
reference, storage = copy.deepcopy(model), model[0].weight.data_ptr()
for name, bits in ("0", 6), ("2", 3):
    round_(model, [name], bits)
    show("output", reference(x), model(x))
    layer = model.get_submodule(name)
    show("weight", reference.get_submodule(name).weight, layer.weight * layer.scale)
assert model[0].weight.data_ptr() == storage
"""


@pytest.mark.parametrize("width", [16, 256], ids=["in memory", "on disk"])
def test_float_weights_survive_a_library_that_overwrites_them(project, width):
    project.write("rounder.py", LIBRARY)
    project.write("rounder_flow.py", FLOW)
    project.write("quantize.py", SCRIPT.replace("WIDTH", str(width)))
    report = report_of(project.analyze())
    assert report.failure is None, project.output

    def printed(name):
        figures = re.findall(rf"^{name} (\S+)", project.output, re.MULTILINE)
        return pytest.approx([float(each) for each in figures], abs=0.01)

    # The first conversion is measured after the second call has overwritten a weight that it shares.
    first, second = report.conversions
    assert [first.output.sqnr_db, second.output.sqnr_db] == printed("output")
    assert [layer.weight_sqnr_db for layer in second.layers] == printed("weight")
    assert [layer.quantized for layer in first.layers] == [True, False]
    assert [override.taken for override in second.overrides] == [("0",), ("2",)]
