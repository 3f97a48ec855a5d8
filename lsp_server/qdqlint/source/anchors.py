"""Carries a place from the text that ran to the text that is there now."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from qdqlint.report import Location
from qdqlint.source.alignment import Alignment
from qdqlint.source.folding import Folding
from qdqlint.source.ranges import span_of
from qdqlint.source.text import Position, Source, Span


class Anchors:
    """Moves locations from an old text of a file to a new one.

    It goes by the syntax tree where only comments and formatting changed, and else by a diff of lines.
    """

    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new = old, new
        self._same_text = old is new or old.lines == new.lines

    @cached_property
    def same_meaning(self) -> bool:
        return self._same_text or self._alike is not None

    def move(self, location: Location) -> Location | None:
        """None for a line that is gone."""
        if self._same_text:
            return location
        end, kept = location.call_end, self._alignment.kept_around(location.line)
        if kept and (not end or end[0] in kept.old):
            shift = kept.shift
            return Location(location.path, location.line + shift, end and (end[0] + shift, end[1]))
        line = self._alignment.new_line(location.line)
        if line is not None and self._old.line(location.line) == self._new.line(line):
            end_line = end and self._alignment.new_line(end[0])
            if not end or (end_line and self._old.line(end[0]) == self._new.line(end_line)):
                return Location(location.path, line, (end_line, end[1]) if end and end_line else None)
        if moved := self._by_syntax(location):
            return moved
        line = self._alignment.rewritten(location.line, self._words(location, None)) or line
        return None if line is None else self._same_call(location, line) or Location(location.path, line)

    def _same_call(self, location: Location, line: int) -> Location | None:
        """An edited line may have gained other statements and calls."""
        new, words = self._folding.new, self._words(location, None)
        calls = (node for node in new.nodes_on(line) if location.call_end and isinstance(node, ast.Call))
        places = (Location(location.path, line, _end_of(call)) for call in calls)
        same = [each for each in places if words.fullmatch(_underlined(new, span_of(new, each)))]
        return same[0] if len(same) == 1 else None

    def span(self, location: Location, quoted: str | None = None) -> Span | None:
        """What to underline now for a location in the old text."""
        if self._same_text:
            return span_of(self._old, location, quoted)
        if not (moved := self.move(location)):
            return None
        fold = self._folding.around(moved.line)
        is_untouched = self._old.line(location.line) == self._new.line(moved.line)
        is_shifted = fold is not None and moved.line - location.line == fold.shift
        if is_shifted or (is_untouched and not self._folding.new.tree):
            then = span_of(self._old, location, quoted)
            return Span(Position(moved.line, then.start.column), Position(moved.line, then.end.column))
        if not self._folding.new.tree:
            found = list(self._words(location, quoted).finditer(self._new.line(moved.line)))
            if len(found) == 1:
                return Span(*(Position(moved.line, column) for column in found[0].span()))
        return span_of(self._new if fold else self._folding.new, moved, quoted)

    def _words(self, location: Location, quoted: str | None) -> re.Pattern[str]:
        """Finds what was underlined."""
        words = _underlined(self._old, span_of(self._old, location, quoted))
        return re.compile(rf"(?<![\w.]){re.escape(words)}(?!\w)")

    def stand_in(self, line: int) -> tuple[Source, int]:
        """A line that reads as this one of the new text does, in a text that is quick to tokenize."""
        if self._same_text:
            return self._old, line
        fold = self._folding.around(line)
        return (self._old, line - fold.shift) if fold else (self._folding.new, line)

    def origins(self, lines: range) -> Iterator[range]:
        """Old lines. A location that is now on `lines` had its own line or its call's end among them."""
        if self._same_text:
            yield lines
            return
        for kept in self._alignment.kept:
            start, stop = max(lines.start, kept.new.start), min(lines.stop, kept.new.stop)
            yield range(start - kept.shift, stop - kept.shift)
        yield from (edited.old for edited in self._alignment.edited)

    @cached_property
    def _alignment(self) -> Alignment:
        return Alignment(self._old.lines, self._new.lines)

    @cached_property
    def _folding(self) -> Folding:
        return Folding(self._old, self._new, self._alignment)

    @cached_property
    def _alike(self) -> tuple[Source, Source] | None:
        """Two texts with one syntax tree that hold all the edits, unless the meaning changed."""
        then, now = self._folding.old.meaning, self._folding.new.meaning
        if then is None or now is None:
            return None
        if then == now:
            return self._folding.old, self._folding.new
        # The same parts in another order. The diff may have paired the wrong one of two equal statements.
        is_unclear = len(then) == len(now) and sorted(then) == sorted(now)
        is_alike = is_unclear and self._new.meaning is not None and self._old.meaning == self._new.meaning
        return (self._old, self._new) if is_alike else None

    def _by_syntax(self, location: Location) -> Location | None:
        if not self._alike:
            return None
        old = self._alike[0]
        call = old.calls_by_end.get(location.call_end) if location.call_end else None
        node = call or next(iter(old.nodes_on(location.line)), None)
        if node is None:
            return None
        alike = self._counterparts[node]
        if call and isinstance(alike, ast.Call):
            return Location(location.path, alike.func.end_lineno or alike.lineno, _end_of(alike))
        return Location(location.path, alike.lineno)

    @cached_property
    def _counterparts(self) -> dict[ast.AST, ast.expr | ast.stmt]:
        assert self._alike
        return dict(zip(self._alike[0].nodes, self._alike[1].nodes, strict=True))


def _end_of(call: ast.Call) -> tuple[int, int]:
    return call.end_lineno or 0, call.end_col_offset or 0


def _underlined(source: Source, span: Span) -> str:
    return source.line(span.start.line)[span.start.column : span.end.column]


@lru_cache(maxsize=32)
def anchors(old: Source, new: Source) -> Anchors:
    return Anchors(old, new)
