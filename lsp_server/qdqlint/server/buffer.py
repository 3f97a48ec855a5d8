"""An open document's text, kept in step with the editor's changes."""

from __future__ import annotations

import bisect
import io
from collections.abc import Callable

from lsprotocol import types


class Buffer:
    """A text that takes incremental changes. pygls's is slower, and also ends lines at form feeds."""

    def __init__(self, text: str, units: Callable[[str], int]) -> None:
        self._lines = _lines(text)
        self._units = units

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def apply(self, change: types.TextDocumentContentChangeEvent) -> None:
        if not isinstance(change, types.TextDocumentContentChangePartial):
            self._lines = _lines(change.text)
            return
        start, end = change.range.start, change.range.end
        # With a line on each side, since a change may join a "\r" and a "\n", or take a line's end away.
        first, stop = max(0, min(start.line, len(self._lines)) - 1), end.line + 2
        before = "".join(self._lines[first : start.line]) + self._cut(start)[0]
        after = self._cut(end)[1] + "".join(self._lines[end.line + 1 : stop])
        self._lines[first:stop] = _lines(before + change.text + after)

    def _cut(self, position: types.Position) -> tuple[str, str]:
        """The position's line, before and after it."""
        line = self._lines[position.line] if position.line < len(self._lines) else ""
        columns = range(len(line.rstrip("\r\n")))
        column = bisect.bisect_left(columns, position.character, key=lambda end: self._units(line[:end]))
        return line[:column], line[column:]


def _lines(text: str) -> list[str]:
    """With their ends as they are."""
    return io.StringIO(text, newline="").readlines()
