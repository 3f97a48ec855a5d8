"""A few numbers that tell whether the float model gave the same output in two runs."""

from __future__ import annotations

import math
from dataclasses import dataclass

_TOLERANCE = 1e-3
"""Far above what another order of the same float32 operations changes."""


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """A summary of the float model's output, by which a trial is known to have had the same model.

    It holds the output's products with fixed vectors of random signs, summed over all batches. Each product
    moves by about the length of a change in the output.
    """

    projections: tuple[float, ...]
    norm: float

    def differs_from(self, other: Fingerprint) -> bool:
        change = math.dist(self.projections, other.projections) / math.sqrt(len(self.projections))
        return change > _TOLERANCE * max(self.norm, other.norm)
