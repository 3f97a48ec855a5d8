"""The fix for a whole model, on made-up conversions where each further bit leaves a quarter of the loss."""

import json
import math
from argparse import Namespace
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from qdqlint.cli.fix_command import FixCommand
from qdqlint.cli.formats import json_format, text_format
from qdqlint.fixes.effects import measured_effect
from qdqlint.fixes.model_fixes import model_fixes
from qdqlint.report import Error, Inputs, Output
from qdqlint.report.losses import Losses
from qdqlint.report.repairs import Repairs
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing import offers as offers_module
from qdqlint.session.fixing.offers import OfferCache, Offers
from qdqlint.session.target import Target
from qdqlint.settings import Settings
from qdqlint.source.edits import FileEdit
from qdqlint.source.text import parsed
from tests.planner.models import TrueTrials, layer, report

MILLION = 1 << 20
FLAGS = (
    "module",
    "profile",
    "python",
    "timeout",
    "batches",
    "weight_formats",
    "launcher",
    "torchrun",
    "path_map",
    "allow_writes",
)
OPTIONS = Namespace(script="my model.py", script_args=["--bits", "4"], **dict.fromkeys(FLAGS))


def spread(loss):
    return [layer(f"l{index}", MILLION, loss / 8) for index in range(8)]


def language_model(divergence):
    def by_kl(each):
        formats = tuple(replace(x, ratios=Losses(kl=x.ratios.squared_error)) for x in each.formats)
        return replace(each, formats=formats, planning_losses=Losses(kl=1.0), alone_kl=divergence / 8)

    made = report(list(map(by_kl, spread(0.001))))
    output = Output(Error(30.0), kl_divergence=divergence, loss="kl")
    return replace(made, runs=(replace(made.conversions[0], output=output),))


@pytest.mark.parametrize(
    ("made", "key"),
    [(report(spread(0.015)), "int5"), (report(spread(0.06)), "int6"), (language_model(0.27), "int6")],
)
def test_a_poor_model_steps_up_no_further_than_it_needs(made, key):
    fixes = model_fixes(made, 0, 20.0)
    bits, step = int(key[-1]), fixes.step_up[0]
    assert (fixes.same_size, step.fix) == ((), SetConfig(0, everywhere=(key,)))
    assert step.added_bytes == (bits - 4) * MILLION
    assert step.gain_db == pytest.approx(10 * math.log10(4 ** (bits - 4)), abs=0.01)


def test_a_model_that_is_good_enough_gets_no_step_up():
    assert model_fixes(report(spread(0.005)), 0, 20.0).step_up == ()
    assert model_fixes(language_model(0.02), 0, 20.0).step_up == ()


def offers_for(made, monkeypatch, cache=None):
    monkeypatch.setattr(offers_module, "edits_for", lambda *_: [FileEdit("quantize.py", "", ())])
    measured = replace(made.conversions[0], inputs=Inputs("script", 4))
    view = DiagnosisView(
        Diagnosis(replace(made, runs=(measured,)), Settings()), lambda path: parsed("run()\n")
    )
    return view, Offers(SimpleNamespace(record=None, target=Target("quantize.py")), view, cache)


def test_check_ends_on_the_fix_although_no_layer_is_to_blame(monkeypatch, capsys):
    view, offers = offers_for(report(spread(0.06)), monkeypatch)
    text_format.show(view, offers, FixCommand(OPTIONS), None)
    title, line, verdict = capsys.readouterr().out.splitlines()[-3:]
    command = line.partition(": ")[2]
    assert title == (
        "Next step up, to 6.0 MB: Use int6 for all layers (estimate: output 12.2 → about 24.3 dB, +2.0 MB)"
    )
    assert (command, verdict) == (
        "qdqlint fix 'my model.py' --max-size +50% -- --bits 4",
        "No warnings, but the output of model is under 20 dB.",
    )
    (run,) = json.loads(json_format.render(view, offers, FixCommand(OPTIONS), False))["runs"]
    assert (run["best_fix"], run["step_up"]["command"]) == (None, command)


def test_a_layer_that_is_not_the_main_loss_shows_the_fix_that_matters(monkeypatch):
    decoy = replace(layer("decoy", MILLION, 0.0005), local=Error(9.0), impact=0.06)
    view, offers = offers_for(report([decoy, layer("small", 4096, 0.008)]), monkeypatch)
    (warning,) = view.diagnostics
    first, *own = offers.for_diagnostic(warning)
    assert (warning.layers, first.action) == (["decoy"], "Use int8 for small")
    assert (own[0].action, own[0].is_minor) == ("Keep decoy in float", True)


def with_repairs(made, **facts):
    return replace(made, runs=(replace(made.conversions[0], repairs=Repairs(**facts)),))


def test_repairs_follow_the_best_fix_and_are_not_among_those_measured_unasked(monkeypatch, capsys):
    made = report([layer("large", MILLION, 0.01), layer("small", 4096, 0.05)])
    view, offers = offers_for(with_repairs(made, possible=("rounding",), estimated_s=12.0), monkeypatch)
    text_format.show(view, offers, FixCommand(OPTIONS), None)
    best, _, repaired = capsys.readouterr().out.partition("Best fix: ")[2].splitlines()[:3]
    action = f"{best.partition(' (')[0]}, and repair with error-compensating rounding"
    assert repaired.startswith(f"With repairs: {action} (estimate: output 12.2 → about 2")
    assert repaired.endswith(", adds about 12 s)")
    assert not any(each.has_repairs for each in offers.for_models())


@pytest.mark.parametrize(("loss", "is_said"), [(0.06, True), (0.001, False)])
def test_check_says_what_keeps_a_poor_model_from_repairs(monkeypatch, capsys, loss, is_said):
    view, offers = offers_for(with_repairs(report(spread(loss)), limit="the inputs are noise"), monkeypatch)
    text_format.show(view, offers, FixCommand(OPTIONS), None)
    assert ("Repairs are not possible, since the inputs are noise." in capsys.readouterr().out) == is_said


@pytest.mark.parametrize(("unfitted_noise", "helps"), [(0.01, True), (0.1, False)])
def test_a_repair_gets_no_credit_for_the_inputs_that_it_was_fitted_to(unfitted_noise, helps):
    before = report(spread(0.1))
    (after,) = with_repairs(report(spread(0.001)), applied=("rounding",), applied_s=3.2).conversions
    samples = (replace(x, noise=unfitted_noise) if x.is_held_back else x for x in after.samples)
    trial = replace(before, runs=(replace(after, samples=tuple(samples)),))
    effect = measured_effect(SetConfig(0, repairs=("rounding",)), before, trial)
    reached_db = -10 * math.log10(unfitted_noise)
    assert effect.text == f"output 10.0 → {reached_db:.1f} dB on unfitted inputs, +0.0 KB, adds 3 s"
    assert (effect.objection is None, effect.quality_db) == (helps, pytest.approx(reached_db))


def test_no_request_waits_for_the_planner(monkeypatch):
    _, offers = offers_for(report(spread(0.06)), monkeypatch, OfferCache(plans=Future()))
    assert offers.for_models() == []


def test_a_layer_that_falls_to_float_unasked_is_an_objection():
    layers, fix = spread(0.06), SetConfig(0, everywhere=("int8",))
    whole, broken = (TrueTrials(layers, dropped=each).run(fix, "output") for each in ((), [("l3", "int8")]))
    assert measured_effect(fix, report(layers), whole).objection is None
    assert measured_effect(fix, report(layers), broken).objection == "it moves l3 to float unasked"
