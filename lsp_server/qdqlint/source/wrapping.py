"""Breaks the long lines that an edit has written, in the way of ruff's formatter."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from qdqlint.source.edits import EditableFile, FileEdit, edit_between
from qdqlint.source.text import Source

WIDTH = 100
_WIDEST = 120
"""A longer line of the user's is an accident, such as an address, and not their style."""
_TOKEN = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\w+|\S""")
_QUOTED_NAME = re.compile(r"""(["'])[\w.]+\1""")
"""No break falls inside one. Without these, the same fix for another layer needs no check of its own."""
_IMPORT = re.compile(r"(\s*from \S+ import )([^(*]+)")


def wrapped(edit: FileEdit) -> FileEdit:
    if not _may_be_too_long(edit):  # Which spares the editor a pass over a large file for each offer.
        return edit
    before, after = edit.source, Source(edit.after)
    own = set(before.lines)
    touched = (len(before.line(each.span.start.line)) for each in edit.edits if "\n" not in each.text)
    width = max(WIDTH, min(_WIDEST, max(map(len, own))), *touched)
    long = [number for number, line in enumerate(after.lines, 1) if len(line) > width and line not in own]
    long = [number for number in long if not _is_inside_a_string(after, number)]
    if not long:
        return edit
    breaker = _Breaker(EditableFile(edit.path, before).unit)
    for number in reversed(long):
        span = after.line_span(number)
        start, end = after.offset(span.start), after.offset(after.code_end(number))
        lines = breaker.lines(after.indent(number), after.text[start:end], must_break=True)
        text = after.newline(number).join(lines).removeprefix(after.indent(number))
        broken = Source(after.text[:start] + text + after.text[end:])
        if _means_the_same(after, broken, (after.text[start:end], text)):
            after = broken
    return edit_between(edit.path, edit.before, after.text)


def _is_inside_a_string(source: Source, line: int) -> bool:
    """The whole text is parsed only where triple quotes above the line seem to be open."""
    above = "\n".join(source.lines[: line - 1])
    return any(above.count(3 * mark) % 2 for mark in "\"'") and source.is_inside_a_string(line)


def _means_the_same(before: Source, after: Source, codes: tuple[str, str]) -> bool:
    """A line is read by itself, so it may turn out to be part of a string or of a tuple without brackets.

    Most lines are a statement, an item or a chained call, which spares the parsing of the whole file.
    """
    is_same = _parse_alike(*(_QUOTED_NAME.sub(r"\1name\1", code) for code in codes))
    return bool(before.tree) and before.meaning == after.meaning if is_same is None else is_same


@lru_cache(maxsize=64)
def _parse_alike(*codes: str) -> bool | None:
    """None if they do not parse by themselves."""
    for form in ("{}", "[{}]", "{{{}}}", "(x{})"):
        with contextlib.suppress(SyntaxError):
            old, new = (ast.dump(ast.parse(form.format(code))) for code in codes)
            return old == new
    return None


def _may_be_too_long(edit: FileEdit) -> bool:
    """Each line that the edit makes is at most an old one plus the longest lines that are put into it."""
    lengths: dict[int, int] = {}
    for each in edit.edits:
        first, last = each.span.start.line, each.span.end.line
        old = sum(len(edit.source.line(number)) for number in {first, last})
        is_whole_lines = each.text.endswith("\n") and not (each.span.start.column or each.span.end.column)
        longest = max(map(len, each.text.splitlines()), default=0)
        if is_whole_lines and longest > WIDTH:
            return True
        if not is_whole_lines:
            lengths[first] = lengths.get(first, old) + longest
    return max(lengths.values(), default=0) > WIDTH


@dataclass(frozen=True)
class _Breaker:
    """Breaks lines, with `unit` for each level of indentation."""

    unit: str

    def lines(self, indent: str, code: str, must_break: bool = False) -> list[str]:
        if not must_break and self._fits(indent, code):
            return [indent + code]
        if found := _IMPORT.fullmatch(code):
            return [f"{indent}{found[1]}(", *self._items(indent, f"{found[2]},", explode=True), f"{indent})"]
        if not (pairs := list(_bracket_pairs(code))):
            return [indent + code]
        fitting = [pair for pair in pairs if self._fits(indent, code[: pair[0]])]
        # Best is the last pair, unless an earlier one holds far more.
        start, end = max(reversed(fitting or pairs[:1]), key=lambda pair: (pair[1] - pair[0]) // 30)
        body = code[start:end].strip()
        items = self._items(indent, body, explode=body.endswith(",") or code[start - 1] in "[{")
        return [*self.lines(indent, code[:start]), *items, *self.lines(indent, code[end:])]

    def _fits(self, indent: str, code: str) -> bool:
        return len(indent.expandtabs(4) + code) <= WIDTH

    def _items(self, outer: str, body: str, explode: bool) -> list[str]:
        indent = outer + self.unit
        commas, clauses = _breaks(body)
        if self._fits(indent, body) and not (explode and commas):
            return [indent + body]
        if clauses or not commas:
            parts = _cut(body, clauses)
        else:
            parts = [f"{part.removesuffix(',')}," for part in _cut(body, commas)]
        return [line for part in parts for line in self.lines(indent, part)]


def _cut(text: str, places: Sequence[int]) -> list[str]:
    return list(filter(None, (text[a:b].strip() for a, b in pairwise([0, *places, len(text)]))))


def _bracket_pairs(code: str) -> Iterator[tuple[int, int]]:
    """What the outermost pairs that open and close on this line hold, unless that is nothing."""
    opened: list[int] = []
    pairs: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(code):
        if token[0] in ("(", "[", "{"):
            opened.append(token.end())
        elif token[0] in (")", "]", "}") and opened:
            start = opened.pop()
            pairs = [*(pair for pair in pairs if pair[0] < start), (start, token.start())]
    return (pair for pair in pairs if code[pair[0] : pair[1]].strip())


def _breaks(body: str) -> tuple[list[int], list[int]]:
    """The places after the commas between items, and those before the clauses of a comprehension."""
    commas: list[int] = []
    clauses: list[int] = []
    depth, in_parameters = 0, False
    for token in _TOKEN.finditer(body):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth:
            continue
        if token[0] in ("lambda", ":"):
            in_parameters = token[0] == "lambda"
        elif token[0] == "for" or (token[0] == "if" and clauses):
            clauses.append(token.start())
        elif token[0] == "," and not in_parameters and not clauses:
            commas.append(token.end())
    return commas, clauses
