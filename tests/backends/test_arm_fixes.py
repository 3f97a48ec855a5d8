"""Fixes for Arm's quantizers: their edits, what the layer really gets, and what the lowering does."""

import dataclasses
import re

import pytest

from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.effects import measured_effect, unmet_promise
from qdqlint.report import (
    ConfigSource,
    Conversion,
    Failure,
    Layer,
    Location,
    Lowering,
    Override,
    QParams,
    Report,
)
from qdqlint.report.lowering import Deviation, Stage, StageComparison, StageFailure
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from qdqlint.source.anchors import anchors
from qdqlint.source.text import Source
from tests.project import diagnostics_of, report_of

PATH = "/project/quantize.py"
A8, A16 = "get_symmetric_quantization_config", "get_symmetric_a16w8_quantization_config"
PLAIN = f"""\
from executorch.backends.arm.quantizer import EthosUQuantizer, {A8}

quantizer = EthosUQuantizer(spec).set_global({A8}(is_per_channel=False))
prepared = prepare_pt2e(model, quantizer)
"""
INT8 = QParams("int8")
LAYERS = (
    Layer("conv", "conv2d", True, "conv", fused=("batch_norm", "relu"), weight_qparams=INT8, override=0),
    Layer("down", "conv2d", True, "down", fused=("batch_norm",), weight_qparams=INT8, override=0),
    Layer("block.add", "add", True, "block", functional=True, override=0),
)


def edited(*fixes, dialect="arm"):
    def end_of(line):
        return Location(PATH, line, (line, len(PLAIN.split("\n")[line - 1])))

    override = Override("global", "", end_of(3), "arm", taken=("conv", "down"))
    config = ConfigSource(dialect, end_of(3), end_of(3), end_of(4))
    report = Report(PATH, (Conversion("pt2e", None, layers=LAYERS, overrides=(override,), config=config),))
    text = PLAIN
    for fix in fixes:
        now = Source(text)
        builder = EditBuilder(lambda _, now=now: now, anchors(Source(PLAIN), now).move)
        text = writing.edits_for(fix, report, builder, None)[0].after
    return text


@pytest.mark.parametrize(
    ("name", "keys", "override"),
    [
        ("down", ("per-channel",), f'set_module_name("down", {A8}(is_per_channel=True))'),
        ("down", ("int16",), f'set_module_name("down", {A16}(is_per_channel=False))'),
        ("down", ("per-channel", "int16"), f'set_module_name("down", {A16}(is_per_channel=True))'),
        ("down", ("float",), 'set_module_name("down", None)'),
        ("conv", ("per-channel",), f'set_node_finder({A8}(is_per_channel=True), InLayers("conv"))'),
        ("block.add", ("int16",), f'set_node_finder({A16}(), InLayers("block.add"))'),
    ],
)
def test_a_fix_is_one_override_that_replaces_the_one_before(name, keys, override):
    for earlier in ([], [SetConfig(0, {name: ("min-max",)})]):
        text = edited(*earlier, SetConfig(0, {name: keys}))
        assert f"False))\nquantizer.{override}\nprepared" in text
        assert (A16 in Source(text).top_level_names) == ("int16" in keys)


def test_16_bits_everywhere_replace_the_global_config():
    text = edited(SetConfig(0, everywhere=("int16",)))
    assert f".set_global(\n    {A16}(is_per_channel=False)\n)" in text


def test_the_legacy_quantizer_gets_no_node_finder():
    assert 'set_module_name("conv", None)' in edited(SetConfig(0, {"conv": ("float",)}), dialect="arm-legacy")
    with pytest.raises(NotEditableError, match="use_composable_quantizer=False"):
        edited(SetConfig(0, {"block.add": ("float",)}), dialect="arm-legacy")


EDGE, LOWERED = Stage("edge"), Stage("lowered")
WRONG = StageComparison("edge", 3.0, Deviation("output", outside=1))


@pytest.mark.parametrize(
    ("stages", "objection"),
    [
        (None, "the edit breaks the lowering: no rescale"),
        ((EDGE,), "the edit breaks the lowering: no rescale"),
        (
            (EDGE, Stage("lowered", failure=StageFailure("running", "crash"))),
            "the edit breaks the lowering: crash",
        ),
        ((EDGE, Stage("lowered", comparison=WRONG)), "with the edit, the lowered stage leaves tolerance"),
        ((EDGE, LOWERED), "the edited script fails: no rescale"),
    ],
)
def test_an_edit_that_breaks_the_lowering_is_not_offered(stages, objection):
    baseline = Report(PATH, (Conversion("pt2e", None),), lowerings=(Lowering(None, stages=(EDGE, LOWERED)),))
    lowerings = (Lowering(None, stages=stages),) if stages else ()
    trial = dataclasses.replace(baseline, lowerings=lowerings, failure=Failure("raised", "no rescale"))
    assert measured_effect(SetConfig(0), baseline, trial).objection == objection
    assert measured_effect(SetConfig(0), trial, trial).objection is None, "it was broken before"


SCRIPT = f"""\
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, TOSAQuantizer, VgfQuantizer
from executorch.backends.arm.quantizer import {A8}
from executorch.backends.arm.tosa import TosaSpecification
from executorch.backends.arm.vgf import VgfCompileSpec
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
batches = [torch.randn(1, 3, 8, 8) for _ in range(2)]
spec = EthosUCompileSpec("ethos-u55-128")


def quantize(quantizer):
    prepared = prepare_pt2e(torch.export.export(model, (batches[0],)).module(check_guards=False), quantizer)
    for batch in batches:
        prepared(batch)
    return convert_pt2e(prepared)


"""
LOWERING = f"""\
with torch.no_grad():
    model[1].weight[0] *= 60
    model[1].bias[0] = -1e3
quantizer = EthosUQuantizer(spec).set_global({A8}(is_per_channel=False))
quantized = quantize(quantizer)
with torch.no_grad():
    want, got = (torch.cat([each(batch) for batch in batches]) for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
program = torch.export.export(quantized, (batches[0],))
edge = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
print(get_delegation_info(edge.exported_program().graph_module).get_summary())
"""


def view_of(session):
    return DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk)


@pytest.mark.system
def test_fixes_are_measured_through_the_lowering(project):
    project.write("quantize.py", SCRIPT + LOWERING)
    session = project.analyze()
    offers, finding = Offers(session, view_of(session)), diagnostics_of(session)[0].findings[0]
    actions = ("Use per-channel weights for 1", "Keep 1 in float")
    assert "may move 1 off the accelerator" in next(
        each.title for each in offers.for_finding(finding) if each.action == actions[1]
    )
    offers.measure([each for each in offers.for_finding(finding) if each.action in actions], RunCallbacks())
    per_channel, in_float = (each for each in offers.for_finding(finding) if each.measured)

    assert per_channel.action == actions[0]
    assert "moves" not in per_channel.title
    assert "moves 1 off the accelerator, changes 1 partition to 2" in in_float.title

    project.write("quantize.py", in_float.edits[0].after)
    session = project.analyze()
    assert "Total delegated subgraphs: 2" in project.output
    promised_db = float(re.search(r"→ ([\d.]+) dB", in_float.title)[1])
    assert project.printed_sqnr() == pytest.approx(promised_db, abs=0.1)
    assert {each.code for each in diagnostics_of(session)} <= {"not-delegated", "weak-calibration"}


QUANTIZERS = f"""\
config = {A8}(is_per_channel=False)
vgf = VgfQuantizer(VgfCompileSpec()).set_global(config)
prepared = prepare_pt2e(torch.export.export(model, (batches[0],)).module(), vgf)
prepared(batches[0])
convert_pt2e(prepared)

tosa = TOSAQuantizer(TosaSpecification.create_from_string("TOSA-1.0+INT")).set_global({A8}())
tosa.set_module_name("3", None)  # expect: unused-override
tosa.set_module_name("head", None)  # expect: unused-override
tosa.set_node_name("conv2d_9", None)  # expect: unused-override
quantize(tosa.set_node_target(torch.ops.aten.conv2d.default, {A8}()))
"""


def test_candidates_follow_the_target_and_the_last_override_wins(project):
    project.write("quantize.py", SCRIPT + QUANTIZERS)
    session = project.analyze()
    project.check_markers(session)
    view = view_of(session)
    vgf, tosa = (
        {each.key for each in conversion.layers[0].candidates} for conversion in view.report.conversions
    )
    assert {"per-channel", "int16", "float"} <= vgf - {"dynamic", "per-tensor"}
    assert "per-tensor" in tosa
    assert not {"int16", "dynamic", "weight-only"} & tosa

    fix = SetConfig(0, {"0": ("int16",), "1": ("per-channel",), "3": ("min-max",)})
    edits = writing.edits_for(fix, view.report, EditBuilder(view.source, view.move), None)
    trial = TrialRunner(session).execute({edit.path: edit.after for edit in edits}, RunCallbacks())
    after = trial.conversions[0]
    assert unmet_promise(fix, view.report.conversions[0], after) is None
    assert [layer.input_qparams[0].dtype for layer in after.layers] == ["int16", "int8", "int8"]
    assert after.layers[1].fused == ("relu",)
    assert [override.taken for override in after.overrides[1:]] == [("0",), ("1",), ("3",)]


DECOMPOSED = f"""\
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        x = self.norm(x)
        scores = x @ x.transpose(-1, -2)
        return scores.relu()


model = Attention()
quantize(EthosUQuantizer(spec).set_global({A8}()))
"""


def test_ops_that_arm_decomposes_stay_on_their_lines(project):
    lines = project.write("quantize.py", SCRIPT + DECOMPOSED).read_text().split("\n")
    written = {layer.fqn: lines[layer.definition.line - 1].split()[0] for layer in project.run().layers}
    assert written.pop("bmm") == "scores"
    written.pop("relu", None)
    assert {(name.partition(".")[0], word) for name, word in written.items()} == {("norm", "x")}
