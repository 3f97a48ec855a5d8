"""Tells a plan that failed from one that helped most inputs and was spoiled by a few."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import median

from qdqlint.report import Conversion
from qdqlint.report.figures import sqnr_db
from qdqlint.report.output import Loss

_FEWEST_SAMPLES = 8
_LEAST_COST_DB = 3.0


@dataclass(frozen=True)
class Outliers:
    """`cost_db` is by how much the gain of all inputs together lies under that of the median one."""

    cost_db: float
    improved: int
    inputs: int


def outliers_of(result: Conversion, start: Conversion, loss: Loss) -> Outliers | None:
    """None for a repair too, whose median input may be one that it was fitted to."""
    before = {each.place: each.loss(loss) for each in start.samples}
    shared = [each for each in result.samples if each.place in before]
    if len(shared) < _FEWEST_SAMPLES or result.repairs.applied:
        return None
    typical_db = median(sqnr_db(before[each.place], each.loss(loss)) for each in shared)
    whole_db = sqnr_db(sum(before[each.place] for each in shared), sum(each.loss(loss) for each in shared))
    if not typical_db > max(0.0, whole_db + _LEAST_COST_DB):
        return None
    improved = sum(each.rows for each in shared if each.loss(loss) < before[each.place])
    return Outliers(typical_db - whole_db, improved, sum(each.rows for each in shared))
