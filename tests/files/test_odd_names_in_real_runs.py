"""The code that a fix writes really selects a layer with an odd name."""

import pytest

from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.disk import on_disk

pytestmark = pytest.mark.system

NAME = "it's a|b `c` <d> 100% [e]*(f)+ :: größe"
"""torch writes names into code as they are, so it cannot trace one with a double quote or a line end."""

SCRIPT = """\
import copy, torch
from torch import nn
{imports}
torch.manual_seed(0)
model = nn.Sequential()
model.add_module({name!r}, nn.Linear(16, 16))
model.add_module("head", nn.Linear(16, 4))
model, x = model.eval(), torch.randn(8, 16)
{body}
quantized(x)
"""
DIALECTS = {
    "pt2e": (
        "from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import *\n"
        "from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e",
        "quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())\n"
        "prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)\n"
        "prepared(x)\nquantized = convert_pt2e(prepared)",
    ),
    "fx": (
        "from torch.ao.quantization import get_default_qconfig_mapping\n"
        "from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx",
        "mapping = get_default_qconfig_mapping()\nprepared = prepare_fx(model, mapping, (x,))\n"
        "prepared(x)\nquantized = convert_fx(prepared)",
    ),
    "eager": ("from torch.ao.quantization import quantize_dynamic", "quantized = quantize_dynamic(model)"),
    "torchao": (
        "from torchao.quantization import Int8WeightOnlyConfig, quantize_",
        "quantized = copy.deepcopy(model)\nquantize_(quantized, Int8WeightOnlyConfig())",
    ),
}


@pytest.mark.parametrize(
    ("dialect", "name"), [*((each, NAME) for each in DIALECTS), ("eager", 'a"\n\\'), ("torchao", 'a"\n\\')]
)
def test_the_layer_alone_goes_to_float(project, dialect, name):
    imports, body = DIALECTS[dialect]
    path = project.write("quantize.py", SCRIPT.format(imports=imports, name=name, body=body))
    report = project.analyze().record.report
    assert [each.fqn for each in report.conversions[0].layers if each.quantized] == [name, "head"]

    (edit,) = writing.edits_for(
        SetConfig(0, {name: ("float",)}), report, EditBuilder(on_disk, lambda at: at), None
    )
    path.write_text(edit.after, encoding="utf-8")
    assert [each.fqn for each in project.run().layers if each.quantized] == ["head"]
