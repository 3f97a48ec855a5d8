"""Lookup by line, in the text that ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from qdqlint.report import Location

T = TypeVar("T")


class LineIndex(Generic[T]):
    """Items that have a location, found by the lines on which that location starts or ends."""

    def __init__(self, entries: Iterable[tuple[Location | None, T]]) -> None:
        self._entries = [(location, item) for location, item in entries if location]
        self._by_line: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (location, _) in enumerate(self._entries):
            self._by_line[location.path][location.line].append(index)
            if location.call_end and location.call_end[0] != location.line:
                self._by_line[location.path][location.call_end[0]].append(index)

    def touching(self, path: str, stretches: Iterable[range]) -> list[tuple[Location, T]]:
        """Those that start or end on these lines of the text that ran, in the order they were given in."""
        by_line = self._by_line.get(path, {})
        found: set[int] = set()
        for stretch in stretches:
            # An editor may ask for "all lines" with the largest number that it knows.
            for line in stretch if len(stretch) < len(by_line) else filter(stretch.__contains__, by_line):
                found.update(by_line.get(line, ()))
        return [self._entries[index] for index in sorted(found)]
