"""Accidents from public bug reports: the figure, the line, the reason, and a fix that really mends them."""

import shutil
from pathlib import Path

import pytest

from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of

CASES = Path(__file__).parent / "cases"
ACCIDENTS = {
    "fused_reused_relu": ("relu", "replaced", "relu is called 2 times", 0.1, 30),
    "exported_in_train_mode": ("5", "training-mode", "the mode that 5 was traced in", 1.5, 44),
    "qat_eval_resets_eps": ("2", "setting", "`eps` of 2 was 0.001, and is now 1e-05", 1.5, 27),
}


def analyzed(project, case):
    shutil.copytree(CASES / case, project.root, dirs_exist_ok=True)
    session = project.analyze()
    assert report_of(session).failure is None
    project.check_markers(session)
    return session


# To prepare for QAT, torchao exports dozens of patterns.
@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.system] * ("qat" in x)) for x in ACCIDENTS]
)
def test_an_accident_is_measured_explained_and_mended(project, case):
    layer, kind, words, tolerance_db, mended_db = ACCIDENTS[case]
    session = analyzed(project, case)
    (conversion,), found = report_of(session).conversions, diagnostics_of(session)[0]
    assert conversion.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=tolerance_db)
    assert (found.code, found.layers, found.cause.kind) == ("model-changed", [layer], kind)
    assert words in found.cause.text

    offers = Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))
    offers.measure(offers.for_diagnostic(found), RunCallbacks())
    (offer,) = offers.for_diagnostic(found)
    assert offer.measured.sqnr_db > mended_db
    assert not TrialRunner(session).recall(offer.edited_sources).report.conversions[0].history.is_changed


def test_a_reloaded_model_is_compared_with_the_float_model_of_the_saved_one(project):
    session = analyzed(project, "reload_healthy")
    saved, served = conversions = report_of(session).conversions
    headlines = [each.output.sqnr_db for each in conversions]
    assert headlines == pytest.approx([project.printed_sqnr()] * 2, abs=0.1)
    assert (saved.history.is_loaded, served.history.is_loaded, served.calibration) == (False, True, None)
    assert [each.call for each in served.history.steps] == ["prepare", "convert", "load_state_dict"]

    edited = {session.target.script: (project.root / "quantize.py").read_text() + "pass\n"}
    trial = TrialRunner(session).run(edited, RunCallbacks()).report
    assert [each.output.sqnr_db for each in trial.conversions] == pytest.approx(headlines)
