"""A record's fixes are planned once, until something that they depend on changes."""

from dataclasses import replace

import pytest

from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.fixing import planning

pytestmark = pytest.mark.recorded


@pytest.fixture
def planned(project, monkeypatch):
    """Analyzes a script, and then gets an entry whenever a model is really planned."""
    project.copy("weight_range").analyze()
    calls, real = [], planning.model_fixes
    monkeypatch.setattr(planning, "model_fixes", lambda *given: calls.append(given) or real(*given))
    return calls


def plans_of(session):
    return planning.recall_or_plan_fixes(session, Diagnosis(session.record.report, session.settings))


def values_of(plans):
    """An `EstimatedEffect` is equal only to itself."""
    return repr(plans)


def test_another_session_gets_the_same_plans_without_planning(project, planned):
    first, second = plans_of(project.session()), plans_of(project.session())
    assert first[0].same_size
    assert first[0].repaired
    assert (values_of(second), len(planned)) == (values_of(first), 1)


def test_another_threshold_plans_anew(project, planned):
    plans_of(project.session())
    plans_of(project.session(**{"sqnr-threshold-db": 45}))
    assert len(planned) == 2


def test_the_plans_of_an_older_record_are_not_taken_for_a_newer_one(project, planned):
    older = project.session()
    older.store(replace(older.record, created_at=older.record.created_at + 1), older.settings)
    plans_of(older)
    plans_of(project.session())
    assert len(planned) == 2


def test_damaged_plans_are_planned_anew(project, planned):
    first = plans_of(project.session())
    (file,) = project.cache.folder.glob("*.plans")
    file.write_bytes(file.read_bytes()[:-1])
    assert (values_of(plans_of(project.session())), len(planned)) == (values_of(first), 2)
