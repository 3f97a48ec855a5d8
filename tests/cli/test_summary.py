"""What the terminal, the JSON and the page say of a whole model, on reports made by hand."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from qdqlint.cli.formats import text_format
from qdqlint.page.content import content_of
from qdqlint.page.subject import Subject
from qdqlint.report import Error, Layer, Output, Report
from qdqlint.report.history import History
from qdqlint.report.inventory import FloatOp, Inventory
from qdqlint.report.json_form import conversion_to_json
from qdqlint.report.sample import Sample
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import ModelOffers
from qdqlint.settings import Settings
from qdqlint.source.text import parsed
from tests.page.reports import SCRIPT, TEXT, layer, run

NO_OFFERS = SimpleNamespace(
    for_diagnostic=lambda _: [],
    for_model=lambda _: ModelOffers(),
    all_for_model=lambda _: [],
    with_repairs=lambda _: None,
)
FLOAT_LAYER = Layer("act", "hardswish", False, impact=0.1)
LAYERS = (
    layer("stem", 40.0, 0.2),
    replace(layer("add", 30.0, 0.3, op="add"), weight_bytes=0, weight_qparams=None),
    replace(layer("add#2", 30.0, 0.4, op="add"), weight_bytes=0, weight_qparams=None),
    FLOAT_LAYER,
)


def view_of(conversion):
    report = Report(SCRIPT, (conversion,), sources={SCRIPT: TEXT})
    return DiagnosisView(Diagnosis(report, Settings(ignore=("non-finite",))), lambda path: parsed(TEXT))


@pytest.fixture
def text(capsys):
    def shown(conversion, **options):
        text_format.show(view_of(conversion), NO_OFFERS, None, None, **options)
        return capsys.readouterr().out

    return shown


@pytest.mark.parametrize(
    ("kl", "agreeing", "verdict"),
    [
        (0.3, 100, ", but the KL divergence of Net at quantize.py:4 is over 0.05"),
        (0.01, 100, ""),
        (None, 60, ", but the top-1 agreement of Net at quantize.py:4 is under 80%"),
        (None, 78, ""),
    ],
)
def test_a_good_sqnr_does_not_hide_changed_predictions(text, kl, agreeing, verdict):
    output = Output(Error(35.0, mse=1.0), kl_divergence=kl, loss="kl" if kl else "squared-error")
    samples = (Sample(100, predictions=100, agreeing=agreeing),)
    conversion = replace(run(LAYERS), output=output, samples=samples)
    assert text(conversion).endswith(f"No warnings{verdict}.\n")
    (on_page,) = content_of(Subject(view_of(conversion)))["runs"]
    assert ("No problem found" in json.dumps(on_page)) == (not verdict)


def test_the_count_is_that_of_the_table(text):
    shown = text(run(LAYERS), all_layers=True)
    header, *rows = (re.split(r"  +", line) for line in shown.split("\n\n")[1].split("\n"))
    assert header == ["layer", "op", "precision", "local SQNR", "propagated", "weight", "impact", "packed"]
    assert rows[0] == ["stem", "conv2d", "int8", "40.0 dB", "37.0 dB", "–", "20%", "2.0 KB"]
    assert [row[2] == "float" for row in rows] == [False, False, False, True]
    assert "3 of 4 layers quantized" in shown
    assert "local SQNR" not in text(run(LAYERS))
    assert "no layers found" in text(run([]), all_layers=True)


def test_the_error_by_op_and_the_ops_in_float(text):
    conversion = run(LAYERS, inventory=Inventory(4096, float_ops=(FloatOp("hardswish", 3, ("a", "b", "c")),)))
    shown, entry = text(conversion), conversion_to_json(conversion)
    assert "2.0 KB packed, 4.0 KB saved;" in shown
    assert "  output error by op: add 70%, conv2d 20%, hardswish 10%\n" in shown
    assert "  in float between quantized layers: hardswish ×3 (in a, b and 1 more)\n" in shown
    assert entry["impact_by_op"] == pytest.approx({"add": 0.7, "conv2d": 0.2, "hardswish": 0.1})
    assert entry["float_ops"] == [{"op": "hardswish", "calls": 3, "modules": ["a", "b", "c"]}]


def test_a_language_model_is_summed_up_by_what_it_predicts(text):
    figures = {
        "kl_divergence": 0.315,
        "next_token_agreement": 0.7,
        "perplexity": 25.5,
        "float_perplexity": 18.25,
    }
    conversion = replace(run(LAYERS), output=Output(Error(25.0), loss="kl", **figures))
    shown = text(conversion, all_layers=True)
    assert "KL divergence 0.315, perplexity 18.25 → 25.50, next-token top-1 agreement 70%" in shown
    assert "KL divergence by op: add 70%" in shown
    assert "share of KL" in shown
    assert conversion_to_json(conversion)["output"]["loss"] == "kl"


@pytest.mark.parametrize(
    ("output", "state", "headline", "verdict"),
    [
        (
            Output(),
            "not-measured",
            "output not measured",
            "the output of Net at quantize.py:4 was not measured",
        ),
        (
            Output(Error(140.0, mse=0.0)),
            "identical",
            "output identical to float (nothing was quantized)",
            "nothing was quantized in Net at quantize.py:4",
        ),
        (
            Output(Error(-140.0), top1_agreement=1.0),
            "not-finite",
            "output is NaN or inf",
            "the output of Net at quantize.py:4 is NaN or inf",
        ),
    ],
)
def test_an_output_without_a_figure_never_reads_as_healthy(text, output, state, headline, verdict):
    conversion = replace(run([FLOAT_LAYER]), output=output)
    shown, view = text(conversion), view_of(conversion)
    assert f": {headline}, 0 of 1 layer quantized" in shown
    assert shown.endswith(f"No warnings, but {verdict}.\n")
    assert "qdqlint fix" not in shown
    assert view.diagnosis.headlines[0].startswith(f"{headline} · 0 of 1")
    assert json.loads(json.dumps(conversion_to_json(conversion), allow_nan=False))["output"]["state"] == state
    (on_page,) = content_of(Subject(view))["runs"]
    assert (on_page["state"], on_page["headline"][0]) == (state, headline)


def test_a_changed_model_is_not_sent_to_fix(text):
    assert "no single layer is to blame" in text(run(LAYERS))
    changed = text(run(LAYERS, history=History(is_changed=True)))
    assert "no single layer is to blame" not in changed
    assert "rounding error by op: add 70%" in changed


@pytest.mark.recorded
def test_check_takes_the_option(project, qdqlint):
    project.copy("weight_range")
    shown = qdqlint("check", "quantize.py", "--layers").stdout
    assert "8 of 8 layers quantized" in shown
    assert len(re.findall(r"^\S+ +(?:conv2d|linear) +int8 .* KB$", shown, re.MULTILINE)) == 8
