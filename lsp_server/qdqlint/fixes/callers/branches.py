"""Turns the changed statements of a function into branches, so that the old ones still run for others."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Sequence

from qdqlint.fixes.builder import NotEditableError
from qdqlint.source.edits import EditableFile, TextEdit
from qdqlint.source.layout import first_line, stands_alone
from qdqlint.source.text import Position, Source, Span

_BLOCKS = ("body", "orelse", "finalbody")


class Branches:
    """Edits `file`, which has the new text. `test` is true for the script that the edit is for."""

    def __init__(self, old: Source, file: EditableFile, test: str) -> None:
        self._old, self._file, self._test = old, file, test
        self._meaning = ast.unparse(ast.parse(test))

    def add(self, old: Sequence[ast.stmt], new: Sequence[ast.stmt]) -> bool:
        """For two texts of one block. False if every change was in such a branch already."""
        matcher = difflib.SequenceMatcher(None, list(map(ast.dump, old)), list(map(ast.dump, new)), False)
        has_added = False
        for tag, a, b, c, d in matcher.get_opcodes():
            if tag == "equal":
                continue
            if b - a == d - c and all(map(_have_one_header, old[a:b], new[c:d])):
                has_added |= sum(map(self._add_inside, old[a:b], new[c:d])) > 0
                continue
            has_added = True
            if c < d:
                self._branch(old[a:b], new[c:d])
            else:
                self._keep_for_others(old[a:b], new, c)
        return has_added

    def _add_inside(self, old: ast.stmt, new: ast.stmt) -> bool:
        is_ours = isinstance(new, ast.If) and ast.unparse(new.test) == self._meaning
        blocks = _BLOCKS[1:] if is_ours else _BLOCKS
        return sum(self.add(getattr(old, name, []), getattr(new, name, [])) for name in blocks) > 0

    def _branch(self, old: Sequence[ast.stmt], new: Sequence[ast.stmt]) -> None:
        source = self._file.source
        indent = source.indent(first_line(new[0]))
        lines = [f"{indent}if {self._test}:", *self._lines(source, new, self._file.unit)]
        if old and isinstance(new[-1], ast.Return):
            lines += self._lines(self._old, old, "")
        elif old:
            lines += [f"{indent}else:", *self._lines(self._old, old, self._file.unit)]
        span = Span(Position(first_line(new[0]), 0), source.line_end(new[-1].end_lineno or 0))
        self._file.add_edit(TextEdit(span, source.newline(span.start.line).join(lines)))

    def _keep_for_others(self, old: Sequence[ast.stmt], block: Sequence[ast.stmt], index: int) -> None:
        if not block:
            raise NotEditableError("the edit empties a block")
        source, neighbour = self._file.source, block[max(0, index - 1)]
        indent, newline = source.indent(first_line(neighbour)), source.newline(neighbour.lineno)
        lines = [
            f"{indent}if {self._test.replace('==', '!=', 1)}:",
            *self._lines(self._old, old, self._file.unit),
        ]
        at = source.line_end((neighbour.end_lineno or 0) if index else first_line(neighbour) - 1)
        self._file.add_edit(TextEdit(Span(at, at), newline + newline.join(lines)))

    @staticmethod
    def _lines(source: Source, statements: Sequence[ast.stmt], indent: str) -> list[str]:
        nodes = (node for each in statements for node in ast.walk(each))
        strings = (source.segment(x) for x in nodes if isinstance(x, ast.Constant | ast.JoinedStr))
        has_long_string = any("\n" in text and text.endswith(('"""', "'''")) for text in strings)
        if has_long_string or not all(stands_alone(source, each) for each in (statements[0], statements[-1])):
            raise NotEditableError("the statement cannot be moved into a branch")
        numbers = range(first_line(statements[0]), (statements[-1].end_lineno or 0) + 1)
        return [line and indent + line for line in map(source.line, numbers)]


def _have_one_header(old: ast.stmt, new: ast.stmt) -> bool:
    """Whether they are compound statements that differ only in their blocks."""

    def header(statement: ast.stmt) -> list[str]:
        blocks = [each for name in _BLOCKS for each in getattr(statement, name, [])]
        return [ast.dump(each) for each in ast.iter_child_nodes(statement) if each not in blocks]

    return type(old) is type(new) and hasattr(old, "body") and header(old) == header(new)
