"""Plans the fixes for each whole model of a diagnosis, at once or on a thread."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from qdqlint.fixes.estimates import EstimatedEffect, ModelFixes
from qdqlint.fixes.model_fixes import fixes_by_size, model_fixes
from qdqlint.report import Conversion
from qdqlint.report.gc_pause import gc_paused
from qdqlint.report.layer import FLOAT
from qdqlint.report.output_state import state_of
from qdqlint.rules import is_a_mistake
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.fixing.stored_plans import plans_from_plain, plans_to_plain
from qdqlint.session.freshness.conditions import own_code_stamp
from qdqlint.session.session import Session


@gc_paused()
def plan_fixes(diagnosis: Diagnosis) -> dict[int, ModelFixes]:
    """By the index of their conversion."""
    report, threshold_db = diagnosis.report, diagnosis.settings.sqnr_threshold_db
    return {index: model_fixes(report, index, threshold_db) for index in _to_plan(diagnosis)}


def recall_or_plan_fixes(session: Session, diagnosis: Diagnosis) -> dict[int, ModelFixes]:
    """The plans for a session's own results are kept in the cache."""
    record, indices = session.record, _to_plan(diagnosis)
    if not (indices and record and record.report is diagnosis.report and record.until != "unfinished"):
        return plan_fixes(diagnosis)
    key = repr((record.created_at, indices, diagnosis.settings.sqnr_threshold_db, own_code_stamp()))
    if (plans := plans_from_plain(session.load_plans(key))) is None:
        plans = plan_fixes(diagnosis)
        session.store_plans(key, plans_to_plain(plans))
    return plans


_curves: WeakKeyDictionary[Diagnosis, dict[int, list[EstimatedEffect]]] = WeakKeyDictionary()


@gc_paused()
def plan_curves(diagnosis: Diagnosis) -> dict[int, list[EstimatedEffect]]:
    """Each conversion's fixes by size. They are kept, so a caller that must not wait can plan on a thread."""
    if diagnosis not in _curves:
        _curves[diagnosis] = {index: fixes_by_size(diagnosis.report, index) for index in _to_plan(diagnosis)}
    return _curves[diagnosis]


def _to_plan(diagnosis: Diagnosis) -> list[int]:
    mistaken = {each.conversion_index for each in diagnosis.findings if is_a_mistake(each)}
    conversions = enumerate(diagnosis.report.conversions)
    return [index for index, each in conversions if index not in mistaken and _is_estimated(each)]


def _is_estimated(conversion: Conversion) -> bool:
    """Without an estimate for any other format, the planner would know only float."""
    candidates = (
        x for layer in conversion.layers for x in (*layer.candidates, *layer.formats) if x.key != FLOAT
    )
    ratios = (each.ratios.of(conversion.output.loss) for each in candidates)
    return state_of(conversion.output) == "measured" and any(each is not None for each in ratios)
