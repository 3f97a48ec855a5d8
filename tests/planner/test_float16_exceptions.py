"""Under FX, a layer that dynamic quantization cannot serve gets float16, at half the bytes of float."""

import pytest

from tests.causes.test_causes import on_x86

pytestmark = [pytest.mark.system, on_x86]

SCRIPT = """\
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).eval()
for index, factor in enumerate((4, 200, 4)):
    model[index].weight.data[0] *= factor
    model[index + 1].weight.data[:, 0] /= factor
batches = torch.randn(8, 16, 256)
prepared = prepare_fx(model, tq.QConfigMapping().set_global(tq.default_qconfig), (batches[0],))
for batch in batches[:4]:
    prepared(batch)
quantized = convert_fx(prepared)
want, got = (torch.cat([each(batch) for batch in batches[4:]]) for each in (model, quantized))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""


def test_float16_is_an_exception_to_a_dynamic_default(project, fix):
    project.write("quantize.py", SCRIPT)

    status, result = fix("--target-sqnr", "24", "--no-repairs")

    assert status == 0
    assert "Use dynamic quantization for all layers." in result["summary"]
    assert [layer.weight_qparams.dtype for layer in project.run().layers] == [
        "int8",
        "int8",
        "float16",
        "int8",
    ]
    assert project.printed_sqnr() > 24
