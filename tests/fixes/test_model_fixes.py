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
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing import offers as offers_module
from qdqlint.session.fixing.offers import OfferCache, Offers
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
    return view, Offers(SimpleNamespace(record=None), view, cache)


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
        "No warnings.",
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


def test_no_request_waits_for_the_planner(monkeypatch):
    _, offers = offers_for(report(spread(0.06)), monkeypatch, OfferCache(plans=Future()))
    assert offers.for_models() == []


def test_a_layer_that_falls_to_float_unasked_is_an_objection():
    layers, fix = spread(0.06), SetConfig(0, everywhere=("int8",))
    whole, broken = (TrueTrials(layers, dropped=each).run(fix, "output") for each in ((), [("l3", "int8")]))
    assert measured_effect(fix, report(layers), whole).objection is None
    assert measured_effect(fix, report(layers), broken).objection == "it moves l3 to float unasked"
