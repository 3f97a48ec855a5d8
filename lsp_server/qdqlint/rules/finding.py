"""What a rule says."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from qdqlint.report import Conversion, Layer, Location

Severity = Literal["error", "warning", "information", "hint"]


@dataclass(frozen=True, slots=True)
class Cause:
    kind: str
    text: str


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    severity: Severity
    location: Location | None
    """None for the first line of the script."""
    message: str
    cause: Cause | None = None
    run: int | None = None
    layer: str | None = None
    harm: float = 0.0
    """Orders findings of one severity."""
    quoted: str | None = None
    """The string on the line that this is about."""
    suggestion: str | None = None
    """What that string probably should have been."""

    def rank(self) -> tuple[int, float]:
        return get_args(Severity).index(self.severity), -self.harm


def place_of(layer: Layer, run: Conversion) -> Location | None:
    return layer.definition or next(iter(layer.calls), run.location)
