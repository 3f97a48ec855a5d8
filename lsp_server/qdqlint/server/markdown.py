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
    lines = [header, *rows]
    # Padded, for editors that show Markdown as it is written.
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = [
        ":" + "-" * (width - 1) if i < text_columns else "-" * (width - 1) + ":"
        for i, width in enumerate(widths)
    ]

    def padded(row: Sequence[str]) -> str:
        cells = (
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row)
        )
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(padded, (header, rule, *lines[1:])))
