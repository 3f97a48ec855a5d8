"""In eager mode, a layer that goes to float ends the rounding of the tensors that only float layers read."""

import pytest

pytestmark = pytest.mark.system

SCRIPT = """\
import copy
import torch
from torch import nn
from torch.ao import quantization as tq

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.stem, self.up, self.down = nn.Linear(256, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.boxes, self.scores = nn.Linear(16, 8), nn.Linear(16, 4)

    def forward(self, x):
        x = self.down(self.up(self.stem(self.quant(x))).relu())
        return self.dequant({result})


model = Net().eval().requires_grad_(False)
{fault}
batches = torch.randn(8, 32, 256)
quantized = copy.deepcopy(model)
quantized.qconfig = tq.get_default_qconfig(torch.backends.quantized.engine)
tq.prepare(quantized, inplace=True)
for batch in batches[:4]:
    quantized(batch)
tq.convert(quantized, inplace=True)
want, got = (torch.cat([each(batch) for batch in batches[4:]])[:, -4:] for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""
OUTLIER_CHANNEL = "model.up.weight[0] *= 300; model.down.weight[:, 0] /= 300"
LARGE_BOXES = "model.boxes.weight[:4] *= 1000"


def printed_before_and_after(project, fix, fault, result="self.boxes(x)"):
    """With the lines of `fix`, as one text."""
    project.write("quantize.py", SCRIPT.format(fault=fault, result=result))
    project.analyze()
    before = project.printed_sqnr()
    _, outcome = fix("--no-repairs")
    project.analyze(measures=["propagated"])
    return before, project.printed_sqnr(), "\n".join(outcome["summary"])


def test_a_layer_with_an_outlying_channel_goes_to_float_with_its_reader(project, fix):
    before, after, summary = printed_before_and_after(project, fix, OUTLIER_CHANNEL)
    assert before < 18 < 28 < after
    assert "Keep up and down in float." in summary


def test_the_last_layer_gives_its_output_unrounded(project, fix):
    before, after, summary = printed_before_and_after(project, fix, LARGE_BOXES)
    assert before < 6 < 25 < after
    assert "The edit restores channels 4–7 of the output." in summary


def test_a_bare_cat_keeps_its_inputs_quantized_and_the_result_says_what_is_lost(project, fix):
    result = "torch.cat([self.boxes(x), self.scores(x)], 1)"
    before, after, summary = printed_before_and_after(project, fix, LARGE_BOXES, result)
    assert max(before, after) < 6
    assert "Wiped out: channels 4–11 of the output." in summary
    assert "failed" not in summary
