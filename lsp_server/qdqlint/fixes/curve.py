"""Size against quality: what the planner estimates for each size, and what trials have measured."""

from __future__ import annotations

from dataclasses import dataclass

from qdqlint.fixes.plans import fix_of
from qdqlint.fixes.search import Search
from qdqlint.fixes.titles import config_title
from qdqlint.report.figures import noise_ratio


@dataclass(frozen=True, slots=True)
class CurvePoint:
    """One model. An estimated one has only the figure that plans are chosen by."""

    packed_bytes: int
    sqnr_db: float | None
    kl_divergence: float | None
    measured: bool
    title: str | None = None
    """Of its edit, where that was tried or is a change of the default alone."""


def curve_of(search: Search) -> list[CurvePoint]:
    """By size."""
    points, start = [], search.start
    for each in search.outcomes:
        output, title = each.conversion.output, config_title(each.fix, start) or None
        points.append(
            CurvePoint(each.conversion.weight_bytes, output.sqnr_db, output.kl_divergence, True, title)
        )
    is_kl, measured_sizes = search.goal.loss(start) == "kl", {point.packed_bytes for point in points}
    for plan in (each for each in search.plans.planner.curve() if each.bytes not in measured_sizes):
        quality_db = search.plans.forecast.quality_db(plan)
        sqnr_db, divergence = (None, noise_ratio(quality_db)) if is_kl else (quality_db, None)
        title = None if plan.exceptions else config_title(fix_of(plan, 0), start) or None
        points.append(CurvePoint(plan.bytes, sqnr_db, divergence, False, title))
    return sorted(points, key=lambda point: point.packed_bytes)
