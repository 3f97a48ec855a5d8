"""Leaves out the statements that an edit did not touch, so that a keystroke never parses a whole file."""

from __future__ import annotations

import ast
import bisect
from collections.abc import Iterator
from functools import cached_property

from qdqlint.source.alignment import Alignment, Stretch
from qdqlint.source.layout import first_line
from qdqlint.source.text import Source, parsed

_PLACEHOLDER = "__folded_by_qdqlint__"


class Folding:
    """Both texts, with a placeholder and empty lines for each series of untouched statements.

    What is left stands where it stood. A series keeps its first and its last statement, since an edit next
    to them may give them a decorator, an `else` or a longer body.
    """

    def __init__(self, old: Source, new: Source, alignment: Alignment) -> None:
        self._old, self._new, self._alignment = old, new, alignment
        self._folds = list(self._within(old.tree)) if old.tree else []
        self._starts = [each.new.start for each in self._folds]

    @cached_property
    def old(self) -> Source:
        # It stays the same while the user types on one line.
        return parsed(_folded(self._old, [each.old for each in self._folds])) if self._folds else self._old

    @cached_property
    def new(self) -> Source:
        return Source(_folded(self._new, [each.new for each in self._folds])) if self._folds else self._new

    def around(self, new_line: int) -> Stretch | None:
        index = bisect.bisect_right(self._starts, new_line) - 1
        return self._folds[index] if index >= 0 and new_line in self._folds[index].new else None

    def _within(self, node: ast.AST) -> Iterator[Stretch]:
        for name in ("body", "handlers", "cases", "orelse", "finalbody"):
            block = getattr(node, name, [])
            index = 0
            while index < len(block):
                yield from self._within(block[index])
                if isinstance(block[index], ast.stmt) and (found := self._fold_after(block, index)):
                    fold, index = found
                    yield fold
                else:
                    index += 1

    def _fold_after(self, block: list[ast.stmt], first: int) -> tuple[Stretch, int] | None:
        """With the index of the statement that follows the fold."""
        kept = self._alignment.kept_around(first_line(block[first]))
        if not kept:
            return None
        last = bisect.bisect_left(block, kept.old.stop, key=lambda each: each.end_lineno or 0) - 1
        if last - first < 2 or not self._starts_its_line(block[first + 1]):
            return None
        while not self._starts_its_line(block[last]):
            last -= 1
        start, stop = first_line(block[first + 1]), first_line(block[last])
        fold = Stretch(range(start, stop), range(start + kept.shift, stop + kept.shift))
        return (fold, last) if start < stop else None

    def _starts_its_line(self, statement: ast.stmt) -> bool:
        line = first_line(statement)
        indent = len(self._old.indent(line))
        if self._old.line(line - 1).endswith("\\") or indent != statement.col_offset:
            return False
        return line == statement.lineno or self._old.line(line).startswith("@", indent)


def _folded(source: Source, folds: list[range]) -> str:
    parts, done = [], 0
    for fold in folds:
        parts += source.lines[done : fold.start - 1]
        parts.append(source.indent(fold.start) + _PLACEHOLDER + "\n" * (len(fold) - 1))
        done = fold.stop - 1
    return "\n".join(parts + source.lines[done:])
