"""Per-channel weights fill their range, so on a CPU without VNNI they need 7-bit activations."""

import pytest

from qdqlint.fixes.model_fixes import model_fixes
from tests.causes.test_causes import on_x86
from tests.project import report_of

pytestmark = [pytest.mark.system, on_x86]

SCRIPT = """\
import os

os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import copy
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx

torch.manual_seed(0)
torch.backends.quantized.engine = "onednn"
model = nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.ReLU(), nn.Conv2d(32, 16, 1))
model[0].weight.data.uniform_(-0.05, 0.05)[0, 0] = -4
batches = torch.rand(8, 4, 32, 6, 6)
trained, example = copy.deepcopy(model), (batches[0],)
prepared = prepare_qat_fx(trained, tq.get_default_qat_qconfig_mapping("{backend}"), example)
for batch in batches[:4]:
    prepared(batch)
quantized = convert_fx(prepared.eval())
want, got = (torch.cat([each(batch) for batch in batches[4:]]) for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""


def test_per_channel_weights_come_with_a_reduced_range(project, fix):
    project.write("quantize.py", SCRIPT.format(backend="x86"))
    project.analyze(measures=["propagated"])
    by_hand = project.printed_sqnr()

    path = project.write("quantize.py", SCRIPT.format(backend="qnnpack"))
    estimated = model_fixes(report_of(project.analyze()), 0, 20).same_size
    assert project.printed_sqnr() < by_hand - 3
    assert {each.fix.everywhere[:1] for each in estimated} == {("reduce-range",)}

    fix()
    project.analyze(measures=["propagated"])
    assert project.printed_sqnr() > by_hand - 1
    assert path.read_text().count("get_default_qat_qconfig_mapping") == 1
