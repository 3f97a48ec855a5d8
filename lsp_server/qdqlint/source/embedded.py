"""Text in another language that stands in a Python string, and how to change it there."""

from __future__ import annotations

import ast
import re
import warnings

from qdqlint.source.edits import TextEdit
from qdqlint.source.text import Source, Span

_OPENING = re.compile(r"""([A-Za-z]*)('''|\"\"\"|'|")""")
_ESCAPE = r"\\(?:\r\n|N\{[^}]*\}|x..|u.{4}|U.{8}|[0-7]{1,3}|[^{}])"
_FIELD = r"\{\{|\}\}|\{(?:[^{}]|\{[^{}]*\})*\}"
FILLED_IN = "filled_in_by_the_script"


class NotSpellableError(Exception):
    """The literal cannot hold some text."""


class EmbeddedText:
    """The value of one literal, with `FILLED_IN` for each field of an f-string or of `str.format`."""

    def __init__(self, source: Source, literal: ast.expr) -> None:
        self._source, written = source, source.segment(literal)
        opening = _OPENING.match(written)
        assert opening
        prefix, self._quote = opening[1].lower(), opening[2]
        self._is_raw = "r" in prefix
        self._has_fields = "f" in prefix or any(_formats(x, literal) for x in source.ancestors(literal))
        special = [r"\\[\\'\"]" if self._is_raw else _ESCAPE, *[_FIELD] * self._has_fields]
        pieces = re.compile("|".join([*special, self._quote, r"\r\n|."]), re.DOTALL)
        first, last = opening.end(), len(written) - len(self._quote)
        start = source.offset(source.span(literal).start)
        self.text, self._offsets = "", []
        self.is_one_literal = written.endswith(self._quote)
        """False for several that Python joins."""
        for piece in pieces.finditer(written, first, last):
            self.is_one_literal &= piece[0] != self._quote
            value = self._value_of(piece[0])
            self.text += value
            self._offsets += [start + piece.start()] * len(value)
        self._offsets.append(start + last)

    def _value_of(self, piece: str) -> str:
        if piece in ("\r\n", "\r"):
            return "\n"
        if piece[1:] and piece[0] in "{}":
            return piece[0] if piece in ("{{", "}}") else FILLED_IN
        if piece[1:] and piece[0] == "\\" and not self._is_raw:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python keeps the backslash of an escape that it lacks.
                return str(ast.literal_eval(f'"{piece}"'))
        return piece

    def line_of(self, offset: int) -> int:
        return self._source.position(self._offsets[offset]).line

    def edit(self, start: int, end: int, text: str) -> TextEdit:
        """`text` takes the place of that part of the value."""
        span = Span(*(self._source.position(self._offsets[each]) for each in (start, end)))
        is_at_the_end = end == len(self.text)
        return TextEdit(span, self._spelled(text, self._source.newline(span.start.line), is_at_the_end))

    def _spelled(self, text: str, newline: str, is_at_the_end: bool) -> str:
        mark, is_triple = self._quote[0], len(self._quote) > 1
        escaped = text if self._is_raw else text.replace("\\", "\\\\")
        ends_it = self._quote in text or (is_at_the_end and text.endswith(mark))
        if self._is_raw and (ends_it or ("\n" in text and not is_triple)):
            raise NotSpellableError
        escaped = escaped.replace(mark, f"\\{mark}") if ends_it else escaped
        escaped = escaped.replace("\n", newline if is_triple else "\\n")
        return re.sub(r"[{}]", r"\g<0>\g<0>", escaped) if self._has_fields else escaped


def _formats(node: ast.AST, literal: ast.expr) -> bool:
    """Whether it is `literal.format`, maybe after `dedent` or `strip`."""
    return isinstance(node, ast.Attribute) and node.attr == "format" and literal in ast.walk(node.value)
