"""What each rule finds in the recorded reports of the scripts in `tests/cases`."""

import dataclasses
import json
import re

import pytest

from qdqlint import rules
from qdqlint.report.baseline import read_baseline
from qdqlint.report.json_form import SCHEMA, conversion_to_json
from qdqlint.settings import Settings
from tests.project import report_of
from tests.worker.scripts import text_at

pytestmark = pytest.mark.recorded

AT_LOWERING = "error at to_edge_transform_and_lower: "
NOISE = "so these figures say little about real data"
FINDINGS = {
    "low-sqnr": {
        "weight_range": [
            "warning at self.expand: blocks.1.expand: # dB, #% of the output error",
            "weight-range: filter 5 of the weight is #× the median, and all 32 filters share one scale "
            "instead of one per channel",
        ],
        "decoy": [
            "warning at self.main: main: # dB, #% of the output error",
            "weight-range: row 0 of the weight is #× the median, and all 64 rows share one scale "
            "instead of one per channel",
            "hint at self.side: side: # dB, #% of the output error",
            "weight-range: row 0 of the weight is #× the median, and all 64 rows share one scale "
            "instead of one per channel",
        ],
        "boxes_and_scores": [
            "warning at return torch.cat: cat: wipes out channels 4–9 of the output (# dB there)",
            "mixed-ranges: inputs of very different range share one scale in this cat: one reaches 713 and "
            "another only # (#×)",
            "hint at self.scores: scores: # dB, #% of the output error",
            "shared-observer: its output stays within #, but shares an observer with boxes and cat, "
            "which stretches its range to 713",
        ],
        "writes_files": [
            "warning at self.b: b: # dB, #% of the output error, and alone takes the output to # dB",
            "weight-range: row 0 of the weight is #× the median, and all 64 rows share one scale "
            "instead of one per channel",
        ],
        "uncalibrated": [],
    },
    "missing-qconfig": {
        "misspelled_rule": [
            "warning at self.classifier: classifier stays in float (# KB)",
            "not-quantized: no rule covers it, and there is no global config",
        ],
        "lowered": [],
    },
    "unused-override": {
        "misspelled_rule": [
            'warning at quantizer.set_module_name: the rule for "clasifier" matches no layer; '
            'did you mean "classifier"?'
        ],
    },
    "unshadowable-op": {
        "unshadowable": [
            "information at noise: randn_like cannot be compared in isolation",
            "random: it is random; both models get the same draws, so its noise does not count as error",
            "information at kept: index cannot be compared in isolation",
            "data-dependent-shape: its shape depends on the data; what follows it has local figures, but no "
            "propagated ones, and is left out of the output SQNR",
        ],
    },
    "bad-calibration": {
        "uncalibrated": [
            "error at quantized: the observers of 0 and 2 saw no data",
            "no-data: the prepared model was not called before this conversion, or not on these paths",
        ],
    },
    "weak-calibration": {
        "healthy": [f"information at quantized: calibration used random noise, {NOISE}"],
        "writes_files": [f"information at quantized: the inputs are random noise, {NOISE}"],
        "uncalibrated": [],
    },
    "not-delegated": {
        "lowered": [
            "warning at x: cumsum: XNNPACK leaves aten.cumsum.default on the CPU, "
            "which causes 1 more partition",
            "unsupported: XNNPACK's partitioner did not take it, and gave no reason",
        ],
    },
    "stage-mismatch": {
        "lowered": [
            "error at return torch.sigmoid: sigmoid is the first layer in which the edge program differs "
            "from the exported one: output at [11, 0] is #, not # (64 of 64 values out of tolerance)",
            "diverges: the model's output at [11, 0] is #, not # (64 of 64 values out of tolerance); "
            "# dB on PyTorch",
        ],
    },
}
"""By code and case: each finding, then its cause. `#` stands for a measured figure."""


def described(report, code, settings=None):
    lines = []
    for finding in rules.check(report, settings or Settings()):
        if finding.code == code:
            start = re.split(r" =|\(", text_at(finding.location))[0]
            lines.append(f"{finding.severity} at {start}: {finding.message}")
            lines += [f"{finding.cause.kind}: {finding.cause.text}"] if finding.cause else []
    return [re.sub(r"-?\d+\.\d+|\d+(?=[%×])", "#", line) for line in lines]


@pytest.fixture
def report_for(project):
    return lambda case: report_of(project.copy(case).analyze())


@pytest.mark.parametrize(("code", "case"), [(code, case) for code in FINDINGS for case in FINDINGS[code]])
def test_what_a_rule_finds(report_for, code, case):
    assert described(report_for(case), code) == FINDINGS[code][case]


def test_every_rule_is_tested():
    below = {"expectation-failed", "regression", "script-error"}
    with_real_runs = {"model-changed", "non-finite", "calibration-mismatch"}  # In history/ and causes/.
    assert {*FINDINGS, *below, *with_real_runs} == rules.RULES.keys()


def test_a_healthy_model_gets_nothing_but_a_word_on_its_data(report_for):
    assert [each.code for each in rules.check(report_for("healthy"), Settings())] == ["weak-calibration"]


def test_low_sqnr_gives_the_layers_own_figures(report_for):
    report = report_for("weight_range")
    layer = report.conversions[0].layers_by_name()["blocks.1.expand"]
    expected = f"blocks.1.expand: {layer.local_sqnr_db:.1f} dB, {layer.impact:.0%} of the output error"
    assert rules.check(report, Settings())[0].message == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Settings(), {"main": "warning", "side": "hint"}),
        (Settings(negligible_impact=0.001), {"main": "warning", "side": "warning"}),
        (Settings(sqnr_threshold_db=10), {"side": "hint"}),
        (Settings(sqnr_threshold_db=1), {}),
        (Settings(ignore=("low-sqnr",)), {}),
    ],
)
def test_low_sqnr_follows_the_settings(report_for, settings, expected):
    found = rules.check(report_for("decoy"), settings)
    assert {each.layer: each.severity for each in found if each.code == "low-sqnr"} == expected


def test_a_misspelled_override_comes_with_its_fix(report_for):
    (fix,) = (each.fix for each in rules.check(report_for("misspelled_rule"), Settings()) if each.fix)
    assert (fix.old, fix.new, '"clasifier"' in text_at(fix.location)) == ("clasifier", "classifier", True)


@pytest.mark.parametrize(
    ("expect", "expected"),
    [
        ({"max-partitions": 2, "edge": {"present": ["tanh"]}}, []),
        (
            {"max-partitions": 1},
            [f"{AT_LOWERING}expected at most 1 partition, found 2", "not-delegated: left on the CPU: cumsum"],
        ),
        (
            {"edge": {"present": ["sigmoid"]}},
            [f"{AT_LOWERING}edge stage: expected at least 1 sigmoid, found 0"],
        ),
    ],
)
def test_expectation_failed(project, report_for, expect, expected):
    found = described(report_for("lowered"), "expectation-failed", project.session(expect=expect).settings)
    assert found == expected


def test_regression(project, report_for):
    report = report_for("weight_range")
    saved = json.dumps({"schema": SCHEMA, "runs": [conversion_to_json(report.conversions[0])]})
    settings = Settings(baseline=read_baseline(saved.encode()))
    assert described(report, "regression", settings) == []

    worse = report_of(project.replace("model.py", "*= 60", "*= 120").analyze())
    assert described(worse, "regression", settings)[:2] == [
        "error at quantized: the output is # dB, down from # dB in the baseline",
        "error at self.expand: blocks.1.expand: # dB, down from # dB in the baseline",
    ]
    assert described(worse, "regression", dataclasses.replace(settings, baseline_margin_db=20)) == []


def test_a_script_error_comes_first_keeps_the_other_findings_and_cannot_be_ignored(project):
    report = report_of(project.copy("dead_row").replace("quantize.py", "print(", "prnt(").analyze())
    settings = Settings(ignore=("script-error", "weak-calibration"))
    assert [each.code for each in rules.check(report, settings)] == ["script-error", "low-sqnr"]
    assert described(report, "script-error") == ["error at prnt: NameError: name 'prnt' is not defined"]
