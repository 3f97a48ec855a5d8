"""What a search for a fix tried, kept for the report's curve of size against SQNR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qdqlint.fixes.search import Point, Search


@dataclass(frozen=True, slots=True)
class Tried:
    change: str
    """Empty for the config that the search started from."""
    weight_bytes: int
    sqnr_db: float | None
    meets_goal: bool = False
    chosen: bool = False


@dataclass(frozen=True, slots=True)
class Searched:
    run: int
    model: str
    points: tuple[Tried, ...]
    target_sqnr_db: float | None = None
    """None where the goal was a metric."""
    results_at: float = 0.0
    """The `created_at` of the record that it started from."""

    @staticmethod
    def of(search: Search, best: Point, results_at: float) -> Searched:
        start, goal = search.start, search.goal
        points = (
            Tried(
                point.plan.title(start.run),
                point.run.weight_bytes,
                point.run.output.sqnr_db,
                goal.is_met(point.run),
                point is best,
            )
            for point in (start, *search.tried)
        )
        target = goal.target if goal.is_sqnr else None
        return Searched(start.plan.run, start.run.model, tuple(dict.fromkeys(points)), target, results_at)
