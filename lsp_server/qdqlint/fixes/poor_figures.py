"""When an output is too poor to pass as healthy, whether or not a layer is to blame."""

from __future__ import annotations

from typing import NamedTuple

from qdqlint.planner.forecast import quality_db
from qdqlint.planner.intervals import agreement_interval
from qdqlint.report import Conversion
from qdqlint.report.figures import sqnr_db
from qdqlint.report.output import POOR_KL
from qdqlint.report.output_state import state_of
from qdqlint.rules.wording import percent

_POOR_AGREEMENT = 0.8


class PoorFigure(NamedTuple):
    figure: str
    bound: str
    """Such as "under 20 dB"."""


def least_good_db(conversion: Conversion, threshold_db: float) -> float:
    """`threshold_db`, but a language model goes by its KL divergence."""
    return sqnr_db(1, POOR_KL) if conversion.output.loss == "kl" else threshold_db


def is_poor(conversion: Conversion, threshold_db: float) -> bool:
    """By the loss that a plan lowers."""
    return quality_db(conversion, conversion.output.loss) < least_good_db(conversion, threshold_db)


def poor_figure(conversion: Conversion, threshold_db: float) -> PoorFigure | None:
    """By any figure. Logits with a large offset have a good SQNR however much their predictions change."""
    output = conversion.output
    if state_of(output) != "measured":
        return None
    if (output.sqnr_db or 0.0) < threshold_db:
        return PoorFigure("output", f"under {threshold_db:g} dB")
    if output.loss == "kl":
        return PoorFigure("KL divergence", f"over {POOR_KL:g}") if is_poor(conversion, threshold_db) else None
    agreement = agreement_interval(conversion.samples)
    if agreement and agreement.high is not None and agreement.high < _POOR_AGREEMENT:
        return PoorFigure("top-1 agreement", f"under {percent(_POOR_AGREEMENT)}")
    return None
