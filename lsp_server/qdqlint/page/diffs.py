"""The difference between two texts of a file, as numbered lines."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Sequence
from itertools import islice

from qdqlint.page.plain import Json
from qdqlint.source.text import Source

_CONTEXT_LINES = 1
_MOST_LINES = 200

_Line = tuple[str, int | None, str]
"""Its sign, its number in the text that it is from, and its text. The sign of a gap is `…`."""


def diff_of(path: str, before: str | None, after: str, script: str) -> Json:
    """`before` is None for a new file, which is only counted: it is generated, and long."""
    old, new = _lines_of(before or ""), _lines_of(after)
    lines = iter(() if before is None else _changes(old, new))
    folder = os.path.join(os.path.dirname(script), "")
    return {
        "name": path.removeprefix(folder),
        "newLines": len(new) if before is None else None,
        "lines": list(islice(lines, _MOST_LINES)),
        "omitted": sum(1 for _ in lines),
    }


def _lines_of(text: str) -> list[str]:
    lines = list(Source(text).lines)
    return lines[:-1] if lines[-1:] == [""] else lines


def _changes(old: Sequence[str], new: Sequence[str]) -> Iterator[_Line]:
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for position, hunk in enumerate(matcher.get_grouped_opcodes(_CONTEXT_LINES)):
        if position:
            yield "…", None, ""
        for tag, old_start, old_end, new_start, new_end in hunk:
            if tag != "equal":
                yield from (("-", index + 1, old[index]) for index in range(old_start, old_end))
            sign = " " if tag == "equal" else "+"
            yield from ((sign, index + 1, new[index]) for index in range(new_start, new_end))
