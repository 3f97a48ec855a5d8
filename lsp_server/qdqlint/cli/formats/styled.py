"""Text with styles. Importing rich takes a sixth of a `check` from the cache, so only a terminal gets it."""

from __future__ import annotations

import os
import sys

from qdqlint.printable import printable

_TERMINAL_SWITCHES = ("FORCE_COLOR", "TTY_COMPATIBLE")


class Text:
    """Pieces of text, each with a style. A line ends only at `end_line`, whatever the pieces hold."""

    def __init__(self, text: str, style: str = "") -> None:
        self.pieces = [(printable(text), style)]

    def append(self, text: str, style: str = "") -> Text:
        self.pieces.append((printable(text), style))
        return self

    def end_line(self) -> Text:
        self.pieces.append(("\n", ""))
        return self


class Console:
    """Prints `Text`: with its styles to a terminal, and plainly elsewhere."""

    def __init__(self) -> None:
        self._rich = None
        if sys.stdout.isatty() or any(name in os.environ for name in _TERMINAL_SWITCHES):
            import rich.console

            self._rich = rich.console.Console(soft_wrap=True, highlight=False)

    def print(self, text: Text) -> None:
        if self._rich:
            import rich.text

            self._rich.print(rich.text.Text.assemble(*text.pieces))
        else:
            print("".join(piece for piece, _ in text.pieces))


def cell_len(text: str) -> int:
    """How wide it is in a terminal."""
    if text.isascii() and text.isprintable():
        return len(text)
    import rich.cells

    return rich.cells.cell_len(text)
