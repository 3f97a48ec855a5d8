"""The ranks that compare one model together, each over its own batches."""

from __future__ import annotations

from typing import Protocol, TypeVar

T = TypeVar("T")


class RankGroup(Protocol):
    """The processes that each measure a share of the batches, and merge their sums."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. All ranks must call this, in the same order."""


class SingleRank:
    """The `RankGroup` of a script that runs in one process."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        return [value]
