"""The fixes that a report lets its reader choose from."""

import pytest

from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.choices import choices_for
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks

pytestmark = pytest.mark.recorded


def offers_and_choices(session):
    view = DiagnosisView(Diagnosis(session.record.report, session.settings), on_disk)
    offers = Offers(session, view)
    return offers, choices_for(session, view, offers, 0)


def best_of(choices):
    (best,) = (each for each in choices if each.is_best)
    return best


def test_a_choice_keeps_its_id_from_estimate_to_measurement_but_not_for_other_results(project):
    session = project.copy("weight_range").analyze()
    offers, choices = offers_and_choices(session)
    estimated = best_of(choices)
    assert estimated.title == "Use per-channel weights for all layers"
    assert (estimated.is_measured, estimated.fix_arguments) == (False, ())
    assert "is_per_channel=True" in estimated.edits[0].after
    assert choices[-1].packed_bytes > estimated.packed_bytes
    assert choices[-1].fix_arguments == ("--max-size", str(choices[-1].packed_bytes))

    offers.measure([estimated.offer], RunCallbacks())
    measured = best_of(offers_and_choices(project.session())[1])
    assert (measured.id, measured.is_measured) == (estimated.id, True)
    assert measured.packed_bytes == estimated.packed_bytes
    assert f"→ {measured.sqnr_db:.1f} dB" in measured.effect

    assert best_of(offers_and_choices(project.analyze())[1]).id != estimated.id
    project.replace("model.py", "*= 60", "*= 2")
    assert offers_and_choices(session)[1] == []


def test_a_mistake_is_mended_before_the_config_is_changed(project):
    best = best_of(offers_and_choices(project.copy("misspelled_rule").analyze())[1])
    assert best.title.endswith('to "classifier"')
    assert (best.is_on_curve, best.fix_arguments) == (False, None)
