"""Markdown in which the user's names stay text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from qdqlint.printable import printable

_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])"
    r"|:(?=//)|(?<=www)\.|@"  # What would become a link.
    r"|^[-+](?=[- ]|$)"  # What would start a list or a rule.
)
_NUMBERED = re.compile(r"^\d+(?=[.)](?: |$))")


def escaped(text: str) -> str:
    return _NUMBERED.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", printable(text).strip()))


def code_block(code: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall(r"`+", code))])
    return f"{fence}python\n{code}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The cells must be escaped already. The columns after the first `text_columns` are right-aligned."""
    columns = []
    for index, (heading, *cells) in enumerate(zip(header, *rows, strict=True)):
        # Padded, for editors that show Markdown as it is written.
        pad = str.ljust if index < text_columns else str.rjust
        width = max(3, len(heading), *map(len, cells))
        columns.append([pad(heading, width), pad(":", width, "-"), *(pad(cell, width) for cell in cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
