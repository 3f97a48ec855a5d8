"""What a rule says."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from qdqlint.report import Conversion, Layer, Location
from qdqlint.rules.fix_types import Fix, RenamePattern

Severity = Literal["error", "warning", "information", "hint"]


@dataclass(frozen=True, slots=True)
class Cause:
    """Why a finding's problem arises: a stable `kind` for programs, and a sentence with the evidence."""

    kind: str
    text: str


@dataclass(frozen=True, slots=True)
class Finding:
    """One problem that a rule sees in a report."""

    code: str
    severity: Severity
    location: Location | None
    """None for the first line of the script."""
    message: str
    cause: Cause | None = None
    conversion_index: int | None = None
    layer: str | None = None
    harm: float = 0.0
    """Orders findings of one severity."""
    quoted: str | None = None
    """The string on the line that this is about."""
    fix: Fix | None = None
    """Without one, `Offers.for_finding` says which of the layer's candidates answer the finding."""
    brief: str | None = None
    """A few words that stand in for the layer's figures, where those do not show the problem."""
    victims: tuple[str, ...] = ()
    """Other layers whose output is lost through this one."""

    @property
    def is_serious(self) -> bool:
        return self.severity in ("error", "warning")

    @property
    def suggestion(self) -> str | None:
        """What `quoted` probably should have been."""
        return self.fix.new if isinstance(self.fix, RenamePattern) else None

    def rank(self) -> tuple[int, float]:
        return get_args(Severity).index(self.severity), -self.harm


def place_of(layer: Layer, conversion: Conversion) -> Location | None:
    return layer.definition or next(iter(layer.calls), conversion.location)
