"""Faults that users have reported, in which no layer's own rounding is to blame."""

from pathlib import Path

import pytest

from qdqlint import rules
from qdqlint.report import Conversion, Layer, Output, Report
from qdqlint.settings import Settings
from tests.project import diagnostics_of, report_of
from tests.worker.scripts import text_at

CAT, FILTER = "cat_keeps_first_scale", "group_size_skips_layers"
JOIN = "torch.cat([self.fine(x), self.coarse(x)], 1)"
FITS = "module.in_features % group == 0"


def analyze(project, case, *edits):
    project.write("quantize.py", (Path(__file__).parent / case / "quantize.py").read_text(encoding="utf-8"))
    for old, new in edits:
        project.replace("quantize.py", old, new)
    session = project.analyze()
    failure = report_of(session).failure
    assert failure is None, f"{failure.message}\n{failure.traceback}"
    return session


def findings(session, code):
    found = (finding for each in diagnostics_of(session) for finding in each.findings)
    return [each for each in found if each.code == code and each.severity != "hint"]


@pytest.mark.parametrize(
    ("edits", "op", "reader"),
    [
        ([], "cat", "head"),
        ([("self.head(both)", "self.head(F.max_pool2d(both, 2).transpose(2, 3))")], "cat", "head"),
        ([("self.head(both)", "both"), ("torch.cat([self", "torch.stack([self")], "stack", "dequant"),
    ],
)
def test_an_op_that_clips_between_modules_is_blamed_on_its_line(project, edits, op, reader):
    session = analyze(project, CAT, *edits)
    (finding,) = findings(session, "low-sqnr")
    assert (finding.layer, finding.cause.kind) == (reader, "bare-op")
    assert text_at(finding.location).startswith(f"both = torch.{op}(")
    assert f"`{op}` is no module, so its result keeps the range of fine" in finding.cause.text
    assert "FloatFunctional" in finding.cause.text
    layer = report_of(session).conversions[0].layers_by_name()[reader]
    assert layer.impact > 0.9
    assert layer.alone_sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.5)


@pytest.mark.parametrize(
    "edits",
    [
        [(JOIN, "torch.cat([self.coarse(x), self.fine(x)], 1)")],
        [
            (JOIN, "torch.cat([self.fine(x), self.fine(x.transpose(2, 3))], 1)"),
            ("self.head(both)", "self.head(F.max_pool2d(F.relu(both), 2)).flatten(1)"),
        ],
        [
            ("torch.cat([self", "self.join.cat([self"),
            ("self.head =", "self.join = torch.ao.nn.quantized.FloatFunctional()\n        self.head ="),
        ],
    ],
    ids=["widest first", "alike ranges", "mended"],
)
def test_ops_that_clip_nothing_raise_no_alarm(project, edits):
    session = analyze(project, CAT, *edits)
    assert findings(session, "low-sqnr") == []
    assert not any(layer.clipped_by for layer in report_of(session).conversions[0].layers)


def test_clipping_that_a_relu_makes_harmless_raises_no_alarm(project):
    session = analyze(project, CAT, ("self.head(both)", "self.head(F.max_pool2d(both, 2).relu())"))
    assert project.printed_sqnr() > 20
    assert findings(session, "low-sqnr") == []


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ([], "the group size 128 does not divide their width (96 and 288)"),
        ([(FITS, f'{FITS} and name != "head"')], "the group size 128 does not divide their width"),
        ([(FITS, "module.out_features < 64"), ("group = 128", "group = 32")], "it returns False for them"),
    ],
)
def test_a_filter_that_leaves_most_weights_in_float_is_told_once(project, edits, cause):
    (finding,) = findings(analyze(project, FILTER, *edits), "missing-qconfig")
    assert finding.severity == "information"
    assert finding.message == "`filter_fn` leaves 94% of the linear weights in float: 0, 2 and 4"
    assert finding.cause.text.startswith(cause)
    assert text_at(finding.location).startswith("quantize_(")


@pytest.mark.parametrize(
    "edits",
    [
        [(FITS, 'name == "6"')],
        [(FITS, "module.out_features < 1000"), ("Linear(128, 32)", "Linear(128, 4000)")],
    ],
    ids=["a name", "a large head"],
)
def test_a_filter_that_spells_out_its_wish_is_left_alone(project, edits):
    session = analyze(project, FILTER, ("group = 128", "group = 32"), *edits)
    assert findings(session, "missing-qconfig") == []


def test_a_stateful_eager_model_has_the_headline_that_it_prints(project):
    session = analyze(
        project,
        CAT,
        ("self.head =", 'self.register_buffer("level", torch.arange(16.0) % 4)\n        self.head ='),
        (JOIN, "torch.cat([self.coarse(x), self.fine(x)], 1)"),
        ("x = self.quant(x)", "x = self.quant(x * self.level.copy_(self.level.roll(1)))"),
    )
    (conversion,) = report_of(session).conversions
    assert conversion.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.5)
    last = conversion.layers_by_name()["head"]
    assert last.propagated_sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.5)


@pytest.mark.parametrize(("loss", "name"), [("kl", "KL divergence"), ("squared-error", "output error")])
def test_impact_is_named_after_the_loss(loss, name):
    layer = Layer("up", "linear", quantized=True, impact=0.8, alone_sqnr_db=12.0)
    conversion = Conversion("torchao", None, "Net", layers=(layer,), output=Output(loss=loss))
    found = rules.check(Report("quantize.py", runs=(conversion,)), Settings())
    (finding,) = (each for each in found if each.code == "low-sqnr")
    assert finding.message.startswith(f"up: 80% of the {name}, ")


def test_a_cat_that_keeps_too_coarse_a_scale_is_blamed_on_its_line(project):
    edits = (JOIN, "torch.cat([self.coarse(x), self.fine(x)], 1)"), ("self.head(both)", "both")
    session = analyze(project, CAT, *edits, ("weight *= 6", "weight *= 600"))
    (finding,) = findings(session, "low-sqnr")
    assert (finding.layer, finding.cause.kind) == ("dequant", "bare-op")
    assert text_at(finding.location).startswith("both = torch.cat(")
    assert "keeps the scale of coarse, which is too coarse" in finding.cause.text
