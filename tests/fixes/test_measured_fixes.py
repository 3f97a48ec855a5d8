"""Offered fixes are written to disk and run, and the edited script's own figure is held against the title."""

import re

import pytest

from qdqlint.cli.main import main
from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.effects import unmet_promise
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.fixer import Fixer, goal_of
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of

X86 = """\
import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer as xiq


def build():
    return xiq.X86InductorQuantizer().set_global(xiq.get_default_x86_inductor_quantization_config())
"""

DEAD_ROW = "model[1].weight[0] *= 60\n    model[1].bias[0] = -1e4"
LOUD_CHANNEL = "model[0].bias[3] = 300\n    model[1].weight[:, 3] = 0"


def view_of(session):
    return DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk)


def measured_offers(session):
    offers, finding = Offers(session, view_of(session)), diagnostics_of(session)[0].findings[0]
    while pending := [each for each in offers.for_finding(finding) if each.is_pending]:
        offers.measure(pending, RunCallbacks())
    return offers.for_finding(finding)


def assert_promises_hold(project, offers):
    assert offers
    for offer in offers:
        for edit in offer.edits:
            project.write(edit.path, edit.after)
        project.analyze(measures=["propagated"])  # The script prints the figure, so no more is needed.
        promised_db = float(re.search(r"→ (-?[\d.]+) dB", offer.title)[1])
        assert project.printed_sqnr() == pytest.approx(promised_db, abs=0.1), offer.title
        for edit in offer.edits:
            project.write(edit.path, edit.before)


@pytest.mark.recorded
def test_a_linear_with_a_fused_relu_keeps_its_fusion(project):
    project.copy("dead_row")
    offers = measured_offers(project.analyze())

    assert offers[0].action == "Use per-channel weights for all layers"
    assert [edit.path for edit in offers[0].edits] == [str(project.root / "config.py")]
    assert {"Keep 1 in float", "Use per-channel weights for 1"} <= {each.action for each in offers}
    assert_promises_hold(project, offers)


@pytest.mark.recorded
@pytest.mark.parametrize("config", [None, X86], ids=["xnnpack", "x86"])
def test_an_activation_is_spared_by_its_producer_and_its_reader_together(project, config):
    project.copy("dead_row").replace("quantize.py", DEAD_ROW, LOUD_CHANNEL)
    if config:
        project.write("config.py", config)
    offers = measured_offers(project.analyze())

    assert "Keep 0 and 1 in float" in [each.action for each in offers]
    assert offers[0].measured.sqnr_db > 30
    assert_promises_hold(project, offers)


@pytest.mark.recorded
def test_a_wiped_out_slice_is_restored_by_keeping_the_cat_in_float(project):
    offers = measured_offers(project.copy("boxes_and_scores").analyze())
    offer = offers[0]
    assert [each.action for each in offers] == ["Keep cat in float"], "no observer helps, so none is offered"
    assert "restores" in offer.title

    assert_promises_hold(project, [offer])
    float_count, quantized_count = map(
        int, re.search(r"(\d+) float, (\d+) quantized", project.output).groups()
    )
    assert quantized_count > 0.9 * float_count


@pytest.mark.recorded
def test_each_candidate_can_be_spelled_and_the_layer_really_gets_it(project):
    session = project.copy("dead_row").replace("quantize.py", DEAD_ROW, "pass").analyze()
    view = view_of(session)
    (run,) = view.report.conversions
    keys = [each.key for each in run.layers[0].candidates]
    assert {
        "per-channel",
        "dynamic",
        "int4-groups",
        "min-max",
        "percentile",
        "symmetric",
    } < set(keys)

    for pair in zip(keys[::2], [*keys[1::2], keys[0]], strict=False):
        plan = SetConfig(0, {"0": pair[:1], "3": pair[1:]})
        edits = writing.edits_for(plan, view.report, EditBuilder(view.source, view.move), None)
        trial = TrialRunner(session).execute({edit.path: edit.after for edit in edits}, RunCallbacks())
        assert trial.failure is None
        assert unmet_promise(plan, run, trial.conversions[0]) is None, (
            trial.conversions[0].layers[-1].weight_qparams
        )


@pytest.mark.recorded
def test_another_observer_under_a_new_default_for_the_weights_keeps_its_promise(project):
    session = project.copy("dead_row").replace("quantize.py", DEAD_ROW, "pass").analyze()
    view = view_of(session)
    (run,) = view.report.conversions
    plan = SetConfig(0, {"3": ("percentile",)}, ("per-channel",))
    edits = writing.edits_for(plan, view.report, EditBuilder(view.source, view.move), None)
    (after,) = TrialRunner(session).execute({x.path: x.after for x in edits}, RunCallbacks()).conversions

    layer = after.layers_by_name()["3"]
    assert (layer.weight_qparams.granularity, layer.output_qparams.observer) == ("per-channel", "percentile")
    assert unmet_promise(plan, run, after) is None
    assert unmet_promise(plan, run, run) == "3 does not get percentile observer"


@pytest.mark.recorded
def test_a_fix_for_one_model_leaves_another_on_the_same_quantizer_alone(project):
    project.copy("dead_row").replace("quantize.py", "build())", "shared)")
    project.replace("quantize.py", "batches = ", "shared = build()\nbatches = ")
    other = """
twin = prepare_pt2e(torch.export.export(model, (batches[0],)).module(), shared)
twin(batches[0])
convert_pt2e(twin)
"""
    project.write("quantize.py", (project.root / "quantize.py").read_text() + other)
    offers = measured_offers(project.analyze())

    assert "also changes" not in next(each.title for each in offers if not each.fix.everywhere)
    assert "also changes Sequential at quantize.py" in next(
        each.title for each in offers if "all layers" in each.title
    )


@pytest.mark.system
def test_the_search_takes_the_cheapest_swaps_and_gives_up_honestly(project):
    project.copy("dead_row")
    session = project.analyze()

    outcome = Fixer(session, goal_of(session.settings, 30, None), RunCallbacks()).search()
    assert outcome.reached
    assert outcome.summary[0] == "Use per-channel weights for all layers."
    assert not Fixer(session, goal_of(session.settings, 150, None), RunCallbacks()).search().reached

    for edit in outcome.edits:
        project.write(edit.path, edit.after)
    project.analyze()
    assert project.printed_sqnr() >= 30


OWN_QUANTIZER = """\
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, Quantizer


class Weights(Quantizer):
    def annotate(self, model):
        spec = get_symmetric_quantization_config().weight
        for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
            annotation = QuantizationAnnotation({node.args[1]: spec}, _annotated=True)
            node.meta.setdefault("quantization_annotation", annotation)
        return model

    def validate(self, model):
        pass


def build():
    return Weights()
"""


@pytest.mark.recorded
def test_a_quantizer_of_the_users_own_gets_float_and_is_told_the_rest(project):
    project.copy("dead_row").write("config.py", OWN_QUANTIZER)
    edit, *by_hand = measured_offers(project.analyze())

    assert edit.action == "Keep 1 in float"
    assert_promises_hold(project, [edit])
    assert "per-channel" in by_hand[0].action
    assert "PerChannelMinMaxObserver" in by_hand[0].obstacle.snippet


EVALUATION = """\
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config


def error(model):
    import __main__

    return max((model(batch) - __main__.model(batch)).abs().max() for batch in __main__.batches)


def candidates():
    return {"seven bits": get_symmetric_quantization_config(True, weight_qmin=-63, weight_qmax=63)}
"""


@pytest.mark.system
def test_fix_writes_an_edit_that_reaches_the_users_metric(project, monkeypatch, capsys):
    project.copy("dead_row").write("evaluation.py", EVALUATION)
    project.replace("quantize.py", "print(", 'print("error", (want - got).abs().max().item())\nprint(')
    settings = {
        "metric": "evaluation.py:error",
        "metric-goal": "min",
        "candidates": "evaluation.py:candidates",
    }
    session = project.analyze(**settings)
    assert float(re.search(r"^error (.*)", project.output, re.MULTILINE)[1]) > 0.02
    assert_promises_hold(
        project, [next(each for each in measured_offers(session) if "seven bits" in each.action)]
    )

    table = "\n".join(f'{key} = "{value}"' for key, value in settings.items())
    project.write("pyproject.toml", f"[tool.qdqlint]\nenv = {{ PYTEST_CURRENT_TEST = '' }}\n{table}\n")
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(project.cache.folder))
    assert main(["fix", "quantize.py", "--target-metric", "0.02"]) == 0
    assert "Wrote config.py." in capsys.readouterr().out
    project.analyze()
    assert float(re.search(r"^error (.*)", project.output, re.MULTILINE)[1]) <= 0.02
