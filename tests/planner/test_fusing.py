"""A script of eager mode that fuses nothing, against the same script fused by hand."""

import pytest

from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.writing import edits_for
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.text import Source
from tests.project import report_of

SCRIPT = """\
import copy
import torch
from torch import nn
from torch.ao import quantization as tq

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(8, 8, 1), {norm}, nn.ReLU()
        self.conv.weight.data *= 3
        self.conv.bias.data[0] = -20

    def forward(self, x):
        {forward}


blocks = nn.Sequential(*(Block() for _ in range({count})))
model = nn.Sequential(tq.QuantStub(), blocks, tq.DeQuantStub()).eval()
batches = torch.randn(8, 4, 8, 6, 6)
quantized = copy.deepcopy(model)
{by_hand}
quantized.qconfig = tq.default_per_channel_qconfig
tq.prepare(quantized, inplace=True)
for batch in batches[:4]:
    quantized(batch)
tq.convert(quantized, inplace=True)
want, got = (torch.cat([each(batch) for batch in batches[4:]]) for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""
WITH_NORM = {"norm": "nn.BatchNorm2d(8)", "forward": "return self.relu(self.norm(self.conv(x)))"}
RELU_ALONE = {"norm": None, "forward": "return self.relu(self.conv(x))"}


def analyzed(project, by_hand="", count=4, **parts):
    project.write("quantize.py", SCRIPT.format(by_hand=by_hand, count=count, **parts))
    return project.run()


@pytest.mark.system
@pytest.mark.parametrize(
    ("parts", "group", "title"),
    [(WITH_NORM, '["conv", "norm", "relu"]', "batch norm"), (RELU_ALONE, '["conv", "relu"]', "ReLU")],
)
def test_all_blocks_are_fused_in_one_loop(project, fix, parts, group, title):
    analyzed(project, f"for block in quantized[1]: tq.fuse_modules(block, {group}, inplace=True)", **parts)
    by_hand_db = project.printed_sqnr()
    analyzed(project, **parts)
    assert project.printed_sqnr() < by_hand_db - 6
    _, outcome = fix("--no-repairs", "--max-size", "+0%")
    project.analyze(measures=["propagated"])
    assert project.printed_sqnr() >= by_hand_db
    assert f"Fuse the {title} into 4 layers." in outcome["summary"]
    assert "Left in float: no layer." in outcome["summary"]
    text = (project.root / "quantize.py").read_text()
    assert f"    tq.fuse_modules(quantized.get_submodule(layer_name), [{group}], inplace=True)" in text


def test_the_estimate_for_a_fused_relu_has_most_of_its_gain_and_no_more(project):
    analyzed(project, 'tq.fuse_modules(quantized[1][0], ["conv", "relu"], inplace=True)', 1, **RELU_ALONE)
    by_hand_db = project.printed_sqnr()
    layer = analyzed(project, count=1, **RELU_ALONE).layers_by_name()["1.0.conv"]
    estimated_db = layer.candidate("fuse-norm").output_sqnr_db
    assert (project.printed_sqnr() + by_hand_db) / 2 < estimated_db < by_hand_db + 1


@pytest.mark.parametrize(
    ("forward", "is_fusible"),
    [
        ("y = self.conv(x); return self.relu(y).reshape(y.shape)", True),
        ("y = self.conv(x); return torch.cat([y, self.relu(y)])", False),
        ("y = self.conv(x); y[:, :1] = y[:, 1:2]; return self.relu(y)", False),
        ("y = self.conv(x); self.relu(y); return y", False),
    ],
)
def test_a_tensor_with_another_reader_is_not_fused_away(project, forward, is_fusible):
    layers = analyzed(project, count=1, norm=None, forward=forward).layers_by_name()
    assert bool(layers["1.0.conv"].fusible) == is_fusible


@pytest.mark.system
def test_a_loop_that_sets_every_qconfig_gets_the_new_default_and_follows_the_fusing(project, fix):
    project.write("quantize.py", SCRIPT.format(by_hand="", count=4, **WITH_NORM))
    loop = "for each in quantized.modules():\n    each.qconfig = tq.default_qconfig"
    project.replace("quantize.py", "quantized.qconfig = tq.default_per_channel_qconfig", loop)
    project.replace("quantize.py", "data[0] = -20", "data[0] = -200; self.conv.weight.data[0] *= 20")
    fix("--no-repairs", "--max-size", "+200KB")
    run, text = project.run(), (project.root / "quantize.py").read_text()

    assert text.index("fuse_modules") < text.index("for each in quantized.modules()")
    assert "each.qconfig = tq.default_qconfig\n" not in text
    assert "batchnorm2d" not in {layer.op for layer in run.layers}
    assert {x.weight_qparams.granularity for x in run.layers if x.weight_qparams} == {"per-channel"}


def test_a_default_that_fuses_keeps_the_exception_for_a_layer_with_its_own_qconfig(project):
    own = "quantized[1][0].conv.qconfig = tq.default_qconfig"
    project.write("quantize.py", SCRIPT.format(by_hand=own, count=2, **RELU_ALONE))
    report, text = report_of(project.analyze()), (project.root / "quantize.py").read_text()
    builder = EditBuilder(lambda path: Source(text), lambda location: location)

    (edit,) = edits_for(SetConfig(0, {"1.0.conv": ("fuse-norm",)}, ("fuse-norm",)), report, builder)

    assert '[["1.0.conv", "1.0.relu"], ["1.1.conv", "1.1.relu"]]' in edit.after


@pytest.mark.system
def test_a_model_that_is_still_in_training_mode_is_fused(project, fix):
    project.write("quantize.py", SCRIPT.format(by_hand="quantized.train()", count=1, **WITH_NORM))
    project.replace(
        "quantize.py", "prepare(quantized, inplace=True)", "prepare(quantized, inplace=True).eval()"
    )
    project.run()
    before_db = project.printed_sqnr()
    fix("--no-repairs", "--max-size", "+0%")

    assert "batchnorm2d" not in {layer.op for layer in project.run().layers}
    assert project.printed_sqnr() > before_db + 6
