"""What a model was calibrated on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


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
