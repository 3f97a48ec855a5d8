"""Plans the fixes for each whole model of a diagnosis, at once or on a thread."""

from __future__ import annotations

from qdqlint.fixes.estimates import ModelFixes
from qdqlint.fixes.model_fixes import model_fixes
from qdqlint.report import Conversion
from qdqlint.report.gc_pause import gc_paused
from qdqlint.report.layer import FLOAT
from qdqlint.report.output_state import state_of
from qdqlint.rules import bad_calibration, calibration_mismatch, model_changed, non_finite
from qdqlint.session.diagnostics.diagnosis import Diagnosis

_MISTAKES = (bad_calibration.CODE, calibration_mismatch.CODE, model_changed.CODE, non_finite.CODE)
"""They have cures of their own, and another config would at best hide them."""


@gc_paused()
def plan_fixes(diagnosis: Diagnosis) -> dict[int, ModelFixes]:
    """By the index of their conversion."""
    report, threshold_db = diagnosis.report, diagnosis.settings.sqnr_threshold_db
    mistaken = {each.conversion_index for each in diagnosis.findings if each.code in _MISTAKES}
    return {
        index: model_fixes(report, index, threshold_db)
        for index, conversion in enumerate(report.conversions)
        if index not in mistaken and _is_estimated(conversion)
    }


def _is_estimated(conversion: Conversion) -> bool:
    """Without an estimate for any other format, the planner would know only float."""
    candidates = (
        x for layer in conversion.layers for x in (*layer.candidates, *layer.formats) if x.key != FLOAT
    )
    ratios = (each.ratios.of(conversion.output.loss) for each in candidates)
    return state_of(conversion.output) == "measured" and any(each is not None for each in ratios)
