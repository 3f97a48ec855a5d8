"""Carries a place from the text that ran to the text that is there now."""

from __future__ import annotations

import ast
import difflib
from functools import cached_property, lru_cache

from qdqlint.report import Location
from qdqlint.source.text import Source

_SIMILAR = 0.5


class Anchors:
    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new = old, new
        self._same_text = old.lines == new.lines

    @cached_property
    def same_meaning(self) -> bool:
        return self._same_text or (self._new.meaning is not None and self._old.meaning == self._new.meaning)

    def move(self, location: Location) -> Location | None:
        """None for a line that is gone."""
        if self._same_text:
            return location
        line = self._lines.get(location.line)
        if line is not None and self._old.line(location.line) == self._new.line(line):
            end = location.call_end
            end_line = end and self._lines.get(end[0])
            if not end or (end_line and self._old.line(end[0]) == self._new.line(end_line)):
                return Location(location.path, line, (end_line, end[1]) if end and end_line else None)
        if self.same_meaning and (moved := self._by_syntax(location)):
            return moved
        return None if line is None else Location(location.path, line)

    def _by_syntax(self, location: Location) -> Location | None:
        call = self._old.calls_by_end.get(location.call_end) if location.call_end else None
        node = call or next(iter(self._old.nodes_on(location.line)), None)
        if node is None:
            return None
        twin = self._twins[node]
        if isinstance(twin, ast.Call) and call and twin.end_lineno and twin.end_col_offset:
            return Location(
                location.path, twin.func.end_lineno or twin.lineno, (twin.end_lineno, twin.end_col_offset)
            )
        return Location(location.path, twin.lineno)

    @cached_property
    def _twins(self) -> dict[ast.AST, ast.expr | ast.stmt]:
        return dict(zip(self._old.nodes, self._new.nodes, strict=True))

    @cached_property
    def _lines(self) -> dict[int, int]:
        old, new = ([line.strip() for line in source.lines] for source in (self._old, self._new))
        # Typing changes one place, so most of the file needs no diff.
        shortest = min(len(old), len(new))
        head = next((index for index in range(shortest) if old[index] != new[index]), shortest)
        tail = next((n for n in range(shortest - head) if old[-1 - n] != new[-1 - n]), shortest - head)
        pairs = [(index, index) for index in range(head)]
        pairs += [(len(old) - n, len(new) - n) for n in range(1, tail + 1)]
        matcher = difflib.SequenceMatcher(
            None, old[head : len(old) - tail], new[head : len(new) - tail], False
        )
        for tag, *bounds in matcher.get_opcodes():
            before, after = (
                range(head + bounds[0], head + bounds[1]),
                range(head + bounds[2], head + bounds[3]),
            )
            if tag == "equal" or len(before) == len(after) == 1:
                pairs += zip(before, after, strict=True)
            elif len(before) * len(after) <= 400:
                pairs += filter(None, (_most_alike(index, old, new, after) for index in before))
        return {before + 1: after + 1 for before, after in pairs}


def _most_alike(index: int, old: list[str], new: list[str], among: range) -> tuple[int, int] | None:
    scored = ((difflib.SequenceMatcher(None, old[index], new[other]).ratio(), -other) for other in among)
    ratio, other = max(scored, default=(0.0, 0))
    return (index, -other) if ratio >= _SIMILAR else None


@lru_cache(maxsize=64)
def anchors(old: Source, new: Source) -> Anchors:
    return Anchors(old, new)
