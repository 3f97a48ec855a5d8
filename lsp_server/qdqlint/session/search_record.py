"""What is stored of a search, for the page's plot of size against quality."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SearchStep:
    """One config that a search tried, and what it gave."""

    change: str
    """The fix's title. Empty for the config that the search started from."""
    weight_bytes: int
    sqnr_db: float | None
    meets_goal: bool = False
    chosen: bool = False
    kl_divergence: float | None = None


@dataclass(frozen=True, slots=True)
class SearchRecord:
    """The steps of one conversion's search."""

    run: int
    """The index of the conversion."""
    model: str
    points: tuple[SearchStep, ...]
    target_sqnr_db: float | None = None
    """None where the goal had none."""
    results_at: float = 0.0
    """The `created_at` of the results that it started from."""
    target_kl: float | None = None
