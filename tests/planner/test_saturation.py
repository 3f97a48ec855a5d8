"""Per-channel weights fill their range, so on a CPU without VNNI they need 7-bit activations."""

import pytest

from qdqlint.fixes.model_fixes import model_fixes
from qdqlint.rules.causes import cause_of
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


AFTER_A_TANH = """\
import os

os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import torch
from torch import nn
from torch.ao import quantization as tq

torch.manual_seed(0)
torch.backends.quantized.engine = "onednn"
model = nn.Sequential(tq.QuantStub(), nn.Tanh(), nn.Conv2d(32, 16, 1), tq.DeQuantStub()).eval()
batches = 3 * torch.randn(8, 4, 32, 6, 6)
model.qconfig = tq.default_qconfig._replace(weight=tq.default_weight_observer.with_args({bounds}))
prepared = tq.prepare(model)
for batch in batches[:4]:
    prepared(batch)
quantized = tq.convert(prepared)
want, got = (torch.cat([each(batch) for batch in batches[4:]]) for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""


def test_after_a_tanh_the_advice_is_a_narrower_weight_and_it_works(project):
    project.write("quantize.py", AFTER_A_TANH.format(bounds=""))
    conversion = project.run()
    layers = conversion.layers_by_name()
    cause = cause_of(layers["2"], conversion, layers, harms_output=True)
    before_db = project.printed_sqnr()
    project.write("quantize.py", AFTER_A_TANH.format(bounds="quant_min=-64, quant_max=63"))
    project.analyze(measures=["propagated"])

    assert "give its weight -64 to 63" in cause.text
    assert project.printed_sqnr() > before_db + 6
