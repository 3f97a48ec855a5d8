"""The ranks that compare one model together, each over its own batches."""

from __future__ import annotations

from typing import Protocol, TypeVar

T = TypeVar("T")


class RankGroup(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. All ranks must call this, in the same order."""


class SingleRank:
    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        return [value]
