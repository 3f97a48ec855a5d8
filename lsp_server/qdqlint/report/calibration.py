"""What a model was calibrated on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from qdqlint.report.location import Location


@dataclass(frozen=True, slots=True)
class Spread:
    """Where the values of one model input lie, over some batches."""

    mean: float
    std: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Mismatch:
    """A model input that is scaled or shifted in calibration, with the output's SQNR on each kind."""

    input: str
    """Such as `input`, `input[1]` or `input['mask']`."""
    position: int | None
    """Of the argument, if it is a plain positional one."""
    calibrated: Spread
    used: Spread
    calibrated_sqnr_db: float
    used_sqnr_db: float


@dataclass(frozen=True, slots=True)
class Calibration:
    """What the prepared model was given before it was converted, and what is wrong with that."""

    batches: int = 0
    samples: int = 0
    observers: int = 0
    fault: Literal["no data", "constant", "not finite"] | None = None
    affected: tuple[str, ...] = ()
    """The layers whose observers have the fault."""
    noise: bool = False
    """Whether the batches look like random numbers."""
    location: Location | None = None
    """The call that gave the prepared model its first batch."""
    mismatch: Mismatch | None = None
    late_config: tuple[Location, ...] = ()
    """The lines that changed the config to no effect, since the observers had been placed."""
