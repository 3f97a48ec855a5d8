"""Creates or updates `qdq_repairs.py`, for all the scripts that import from it."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.callers.others import OtherScripts
from qdqlint.fixes.repairing.bundle import FILE, MODULE, bundle
from qdqlint.report import Report
from qdqlint.source.edits import FileEdit, edit_between, new_file
from qdqlint.source.text import Source, parsed


def repairs_file(
    importers: Sequence[str], edits: Sequence[FileEdit], report: Report, builder: EditBuilder
) -> list[FileEdit]:
    """Beside `importers`, as they are after `edits`. Empty if the file has all that they need."""
    path = Path(importers[0]).with_name(FILE)
    present = builder.source(str(path))
    if not present and os.path.lexists(path):
        raise NotEditableError(f"there is a {FILE} that qdqlint did not write; rename it")
    texts = {each: builder.file(each).source.text for each in importers}
    texts |= {each.path: each.after for each in edits}
    if present:
        texts = dict(_other_importers(path, report, builder)) | texts
    wanted = frozenset(name for text in texts.values() if MODULE in text for name in _taken_by(text))
    if not present:
        return [new_file(str(path), bundle(wanted))]
    # An editor creates the file empty, and it stays so if its text is never saved.
    edit = edit_between(str(path), present.text, bundle(wanted, present.text or None))
    return [edit] if edit.edits else []


def _other_importers(path: Path, report: Report, builder: EditBuilder) -> Iterator[tuple[str, str]]:
    loaded = {each: source.text for each in report.sources if (source := builder.source(each))}
    for other, text in (OtherScripts(report).outside | loaded).items():
        own = Path(other).with_name(FILE)
        if (
            MODULE in text
            and Path(other) != own
            and (own == path or not own.exists() or f".{MODULE}" in text)
        ):
            yield other, text


def _taken_by(text: str) -> set[str]:
    """All of its words, unless its imports name what it takes. A notebook does not parse as a module."""
    names = _imported_names(parsed(text))
    return names if names and "*" not in names else set(re.findall(r"\w+", text))


def _imported_names(source: Source) -> set[str]:
    """Empty if the module is also imported as a whole."""
    names: set[str] = set()
    for node in source.nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and any(MODULE in x.name for x in node.names):
            return set()
        if isinstance(node, ast.ImportFrom) and MODULE in (node.module or ""):
            names.update(each.name for each in node.names)
    return names
