"""The difference between two texts of a file, as numbered lines."""

from __future__ import annotations

import ast
import difflib
import os
from collections.abc import Iterator, Sequence

from qdqlint.page.plain import Json
from qdqlint.source.text import Source
from qdqlint.source.yaml_source import source_of

_CONTEXT_LINES = 1
_MOST_LINES = 300

_Hunk = Sequence[tuple[str, int, int, int, int]]
_Line = tuple[str, int | None, str]
"""Its sign, its number in the old text, and its text. The sign of a gap is `…`."""


def diff_of(path: str, before: str | None, after: str, script: str) -> Json:
    """`before` is None for a new file, which is only counted: it is generated, and long.

    Changes of imports are listed apart, so that they do not push the fix itself out of sight.
    """
    old, new = source_of(path, before or ""), source_of(path, after)
    matcher = difflib.SequenceMatcher(None, _lines_of(old), _lines_of(new), autojunk=False)
    hunks = [] if before is None else list(matcher.get_grouped_opcodes(_CONTEXT_LINES))
    main = [hunk for hunk in hunks if not _changes_only_imports(hunk, old, new)] or hunks
    lines = list(_numbered(main, old, new))
    return {
        "name": path.removeprefix(os.path.join(os.path.dirname(script), "")),
        "newLines": len(_lines_of(new)) if before is None else None,
        "lines": lines[:_MOST_LINES],
        "omitted": len(lines[_MOST_LINES:]),
        "imports": list(_numbered([hunk for hunk in hunks if hunk not in main], old, new)),
    }


def _lines_of(source: Source) -> list[str]:
    return source.lines if source.lines[-1] else source.lines[:-1]


def _changes_only_imports(hunk: _Hunk, old: Source, new: Source) -> bool:
    changes = (ends for tag, *ends in hunk if tag != "equal")
    return all(_are_imports(old, range(a, b)) and _are_imports(new, range(c, d)) for a, b, c, d in changes)


def _are_imports(source: Source, indices: range) -> bool:
    body = source.tree.body if source.tree else []
    imports = (each for each in body if isinstance(each, ast.Import | ast.ImportFrom))
    covered = {index for each in imports for index in range(each.lineno - 1, each.end_lineno or 0)}
    return all(index in covered or not source.lines[index].strip() for index in indices)


def _numbered(hunks: Sequence[_Hunk], old: Source, new: Source) -> Iterator[_Line]:
    for position, hunk in enumerate(hunks):
        if position:
            yield "…", None, ""
        for tag, old_start, old_end, new_start, new_end in hunk:
            sign = " " if tag == "equal" else "-"
            yield from ((sign, index + 1, old.lines[index]) for index in range(old_start, old_end))
            if tag != "equal":
                yield from (("+", None, line) for line in new.lines[new_start:new_end])
