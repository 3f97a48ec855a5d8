"""The shape of a tensor's float values, packed so that a report of thousands of layers stays small."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

BINS = 64
"""Of a histogram, and the most channel ranges that are kept."""
_FULL = 32767


@dataclass(frozen=True, slots=True)
class Distribution:
    """A tensor's histogram and channel ranges, for the page to draw.

    Both arrays are little-endian int16. They refer to the `low` and `high` of their `Evidence`.
    """

    histogram: bytes = field(default=b"", repr=False)
    """How many of a sample of the values fall into each of equal bins from `low` to `high`."""
    channel_ranges: bytes = field(default=b"", repr=False)
    """The least and the greatest value of each group of channels, where 32767 is the tensor's peak."""
    channels_per_group: int = 1

    @staticmethod
    def of(
        counts: Sequence[int], ranges: Sequence[Sequence[float]] = (), channels_per_group: int = 1
    ) -> Distribution:
        bounds = [bound for pair in ranges for bound in pair]
        peak = max(map(abs, bounds), default=0.0) or 1.0
        return Distribution(
            _packed([min(count, _FULL) for count in counts]),
            _packed([round(bound / peak * _FULL) for bound in bounds]),
            channels_per_group,
        )


def _packed(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}h", *numbers)
