"""The histogram and the channel ranges that the report draws."""

from __future__ import annotations

import math

from torch import Tensor

from qdqlint.report.distribution import BINS, Distribution
from qdqlint.worker.compare.devices import in_float64


class Extremes:
    """The least and the greatest value of each channel, over all batches."""

    def __init__(self) -> None:
        self._bounds: tuple[Tensor, Tensor] | None = None
        self._has_channels = True

    def add(self, lows: Tensor, highs: Tensor) -> None:
        least, greatest = self._bounds or (lows, highs)
        if lows.dim() and least.shape == lows.shape:
            self._bounds = least.minimum(lows), greatest.maximum(highs)
        else:  # An axis whose length changes, such as that of attention scores, holds no channels.
            self._has_channels = False

    def merge(self, other: Extremes) -> None:
        self._has_channels &= other._has_channels
        if other._bounds:
            self.add(*other._bounds)

    def distribution(self, sample: Tensor, low: float, high: float) -> Distribution | None:
        if not (math.isfinite(low) and math.isfinite(high) and bool(sample.isfinite().all())):
            return None
        positions = (in_float64(sample) - low) / (high - low or 1.0)
        counts = (positions * BINS).long().clamp(0, BINS - 1).bincount(minlength=BINS)
        # The extremes are known although the sample may have missed them, and they set the range.
        ends = [0, -1] if high > low else [0]
        counts[ends] = counts[ends].clamp(min=1)
        if not (self._bounds and self._has_channels and all(each.isfinite().all() for each in self._bounds)):
            return Distribution.of(counts.tolist())
        lows, highs = (each.tolist() for each in self._bounds)
        size = math.ceil(len(lows) / BINS)
        groups = [slice(first, first + size) for first in range(0, len(lows), size)]
        return Distribution.of(
            counts.tolist(), [(min(lows[each]), max(highs[each])) for each in groups], size
        )
