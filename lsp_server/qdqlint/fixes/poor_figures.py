"""Which figure of an output keeps it from passing as healthy, whether or not a layer is to blame."""

from __future__ import annotations

from typing import NamedTuple

from qdqlint.planner.intervals import agreement_interval
from qdqlint.report import Conversion
from qdqlint.report.output import POOR_KL
from qdqlint.report.output_state import state_of
from qdqlint.rules.wording import percent

_POOR_AGREEMENT = 0.8


class PoorFigure(NamedTuple):
    figure: str
    bound: str
    """Such as "under 20 dB"."""


def poor_figure(conversion: Conversion, threshold_db: float) -> PoorFigure | None:
    """Logits with a large common offset have a good SQNR however much their predictions change."""
    output = conversion.output
    if state_of(output) != "measured":
        return None
    if (output.sqnr_db or 0.0) < threshold_db:
        return PoorFigure("output", f"under {threshold_db:g} dB")
    if output.loss == "kl":
        return (
            PoorFigure("KL divergence", f"over {POOR_KL:g}")
            if (output.kl_divergence or 0.0) > POOR_KL
            else None
        )
    agreement = agreement_interval(conversion.samples)
    if agreement and agreement.high is not None and agreement.high < _POOR_AGREEMENT:
        return PoorFigure("top-1 agreement", f"under {percent(_POOR_AGREEMENT)}")
    return None
