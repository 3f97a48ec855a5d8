"""A fix as it is shown to the user."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.effects import MeasuredEffect
from qdqlint.fixes.estimates import WORTH_SHOWING_DB, EstimatedEffect
from qdqlint.rules.fix_types import Fix, SetConfig
from qdqlint.source.edits import FileEdit


@dataclass(frozen=True)
class Offer:
    """A fix with its edit and its effect, as a quick fix or a `fix:` line shows it."""

    fix: Fix
    action: str
    """The title, without the effect."""
    estimate: str | None = None
    """Only a fix that the shadows chose has one."""
    edits: Sequence[FileEdit] = ()
    obstacle: NotEditableError | None = None
    measured: MeasuredEffect | None = None
    not_measured: str | None = None
    """Why its trial said nothing about the edit, which leaves the estimate."""
    gain_db: float | None = None
    """For a fix that the shadows chose: what the model gains, as measured or else as estimated."""
    expected: EstimatedEffect | None = None
    """The figures that `estimate` puts in words."""

    @property
    def edited_sources(self) -> dict[str, str]:
        return {edit.path: edit.after for edit in self.edits}

    @property
    def is_pending(self) -> bool:
        """Whether its trial has yet to run."""
        return bool(self.edits) and self.measured is None and self.not_measured is None

    @property
    def has_repairs(self) -> bool:
        return isinstance(self.fix, SetConfig) and bool(self.fix.repairs)

    @property
    def is_minor(self) -> bool:
        return self.gain_db is not None and self.gain_db < WORTH_SHOWING_DB

    @property
    def title(self) -> str:
        effect = self.measured.text if self.measured else self.estimate and f"estimate: {self.estimate}"
        return f"{self.action} ({effect})" if effect else self.action


@dataclass(frozen=True)
class ModelOffers:
    """The fixes for one model as a whole."""

    best: Offer | None = None
    """It keeps the size. `qdqlint fix` without a goal writes it, or one that measures better."""
    step_up: Offer | None = None
    """A larger format for all layers, where `best` leaves the model poor."""
    step_up_bytes: int = 0
    """The packed size with that format."""

    @property
    def all(self) -> list[Offer]:
        return [each for each in (self.best, self.step_up) if each]
