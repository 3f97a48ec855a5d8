"""`[tool.qdqlint.expect]` from its text to its findings, on a hand-built report."""

import dataclasses
import re

import pytest

from qdqlint import rules, settings
from qdqlint.report import Conversion, Error, Failure, Location, Lowering, Output, Report
from qdqlint.report.lowering import AnnotationCount, Delegation, Partition, Stage

CONVERT, TO_EDGE, LOWER = (Location("/project/lower.py", line) for line in (10, 20, 30))
AFFINE = "int8 per-tensor affine"
STAGES = (
    Stage(
        "transformed",
        annotations=(
            AnnotationCount("aten.conv2d.default", (AFFINE, "int8 per-channel symmetric"), AFFINE, 2),
            AnnotationCount("aten.conv2d.default", (AFFINE, "int8 per-tensor symmetric"), "none", 1),
        ),
    ),
    Stage(
        "edge",
        TO_EDGE,
        {"aten.convolution.default": 3, "aten.add.Tensor": 2, "aten.add.Scalar": 1, "aten.addmm.default": 1},
        {"int8": 3},
        {"float32": 7},
        float_sqnr_db=30.0,
    ),
    Stage("lowered", LOWER, tosa_operators={"CONV2D": 3}, tosa_dtypes={"INT8": 9}, float_sqnr_db=24.0),
)
LOWERING = Lowering(LOWER, run=0, stages=STAGES, delegation=Delegation((Partition("TOSABackend", 4),) * 2))
REPORT = Report(
    CONVERT.path, (Conversion("pt2e", CONVERT, output=Output(Error(30.0))),), lowerings=(LOWERING,)
)


@pytest.fixture
def failures(tmp_path):
    def check(text, report=REPORT):
        (tmp_path / "pyproject.toml").write_text(f"[tool.qdqlint.expect]\n{text}")
        found = rules.check(report, settings.load(tmp_path / "lower.py"))
        return [(each.location.line, each.message) for each in found if each.code == "expectation-failed"]

    return check


def test_what_holds_is_not_reported(failures):
    assert not failures("""
        min-sqnr-db = 24
        max-partitions = 2
        edge.operators = { "aten.add.Tensor" = 2, aten.add.Scalar = 1, add = 3, convolution.at-most = 3 }
        edge.present = ["aten.convolution"]
        edge.absent = ["aten.mm"]
        edge.placeholder-dtypes = { int8 = 3, int16 = 0 }
        lowered.tosa-operators = { conv2d = { at-least = 1, at-most = 3 } }
        transformed.annotations = [
            { op = "conv2d", inputs = ["int8", "int8 per-channel"], count = 2 },
            { output = "none", count = 1 },
        ]
    """)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("min-sqnr-db = 35", 10, "expected an output SQNR of at least 35.0 dB, found 30.0 dB"),
        ("min-sqnr-db = 25", 30, "at least 25.0 dB, found 24.0 dB at the lowered stage"),
        ("max-partitions = 1", 30, "expected at most 1 partition, found 2"),
        ("edge.operators.add = 2", 20, "edge stage: expected 2 add, found 3"),
        ('edge.present = ["linear"]', 20, "edge stage: expected at least 1 linear, found 0"),
        ('edge.absent = ["addmm"]', 20, "edge stage: expected no addmm, found 1"),
        ("edge.placeholder-dtypes.int8 = 4", 20, "expected 4 int8 placeholders, found 3"),
        ("edge.operator-dtypes.float32.at-most = 2", 20, "expected at most 2 ops of dtype float32, found 7"),
        ("lowered.tosa-operators.CONV2D = 0", 30, "lowered stage: expected no TOSA CONV2D, found 3"),
        ("lowered.tosa-dtypes.INT8 = 8", 30, "expected 8 TOSA tensors of INT8, found 9"),
        (
            'transformed.annotations = [{ op = "conv2d", output = "int8", count = 3 }]',
            30,
            "expected 3 annotated conv2d with output int8, found 2",
        ),
        ('serialized.absent = ["sort"]', 30, "serialized stage, found only transformed, edge and lowered"),
    ],
)
def test_a_broken_expectation_gives_expected_and_found(failures, text, line, message):
    ((found_line, found),) = failures(text)
    assert (found_line, found[-len(message) :]) == (line, message)


def test_what_cannot_be_checked_fails_unless_the_script_was_cut_short(failures):
    report = dataclasses.replace(REPORT, lowerings=())
    expected = (10, "expected the lowered stage, but no ExecuTorch lowering was seen")
    assert failures("max-partitions = 1", report) == [expected]
    assert not failures("max-partitions = 1", dataclasses.replace(report, is_partial=True))
    assert not failures("max-partitions = 1", dataclasses.replace(report, failure=Failure("raised", "")))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("max-partition = 1", "unknown key `max-partition`; did you mean `max-partitions`?"),
        ("egde.absent = []", "did you mean `edge`?"),
        ("edge.operator = {}", "unknown key `edge.operator`; did you mean `operators`?"),
        ("edge = 3", "`edge`, which must be a table, not 3"),
        ("min-sqnr-db = nan", "`min-sqnr-db`, which must be a number"),
        ("max-partitions = true", "must be a whole number from 0, not True"),
        ("edge.operators.add = -1", "`edge.operators.add`, which must be a whole number from 0"),
        ("edge.operators.add.max = 1", "bounds are `at-least` and `at-most`"),
        ("edge.operators.add = { at-least = 2, at-most = 1 }", "`at-least` is above its `at-most`"),
        ('edge.absent = "sort"', "must be a list of names"),
        ("edge.operator-dtypes.fp32 = 0", "`fp32` in `edge.operator-dtypes`, which is no dtype"),
        ("edge.tosa-operators.CONV2D = 1", "only the `lowered` stage has those"),
        ('transformed.annotations = [{ op = "add" }]', "without a `count`"),
    ],
)
def test_a_mistake_in_the_table_is_named(failures, text, error):
    with pytest.raises(settings.SettingsError, match=f"pyproject.toml: `expect` .*{re.escape(error)}"):
        failures(text)
