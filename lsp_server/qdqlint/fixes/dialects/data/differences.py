"""What has to change in a table or a list, whichever language it is written in."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

P = TypeVar("P")
Table = Mapping[str, Any]
"""Its values are strings, numbers, booleans, lists of those, and tables."""


@dataclass(frozen=True)
class TableChange:
    """The keys to change. Those that neither table has are the user's business, and stay."""

    removed: list[str]
    changed: list[str]
    added: list[str]

    @staticmethod
    def of(written: Collection[str], old: Table, new: Table) -> TableChange:
        """`old` is what the library made of the text, so it also has the defaults."""
        different = [key for key in new if key not in old or old[key] != new[key]]
        return TableChange(
            [key for key in written if key in old and key not in new],
            [key for key in different if key in written],
            [key for key in different if key not in written],
        )


def list_change(
    written: Sequence[object], old: Sequence[object], new: Sequence[object]
) -> tuple[list[int], list[object]] | None:
    """The places of the items to remove, and the items to add. None if one to remove is not written out."""
    dropped = [each for each in old if each not in new]
    if any(each not in written for each in dropped):
        return None
    added = [each for each in new if each not in old and each not in written]
    return [place for place, each in enumerate(written) if each in dropped], added


def removals(items: Sequence[tuple[P, P]], removed: Collection[int]) -> Iterator[tuple[P, P]]:
    """What to cut from between brackets, with the commas. `items` are starts and ends, and one stays."""
    last = max(place for place in range(len(items)) if place not in removed)
    yield from ((items[place][0], items[place + 1][0]) for place in removed if place < last)
    if last < len(items) - 1:
        yield items[last][1], items[-1][1]
