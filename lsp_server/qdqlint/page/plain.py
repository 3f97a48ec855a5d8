"""Figures and places in the form that the page's scripts read."""

from __future__ import annotations

import math
from typing import Any

from qdqlint.report import Location

Json = dict[str, Any]


def figure(value: float | None) -> float | None:
    """JSON has no infinity and no NaN, and nobody reads the seventh digit."""
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


def place(location: Location | None) -> Json | None:
    return {"path": location.path, "line": location.line} if location else None
