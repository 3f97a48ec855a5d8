"""The user's files as they are on disk, whatever an editor holds."""

from __future__ import annotations

import ast
import dataclasses
import os
from collections.abc import Callable

from qdqlint.report import Report
from qdqlint.report.size_limits import MOST_SOURCE_BYTES
from qdqlint.source.files import read_source
from qdqlint.source.text import Source, parsed

Texts = Callable[[str], Source | None]
"""The current text of a file: the editor's where it is open, else the disk's."""


def on_disk(path: str) -> Source | None:
    text = read_source(path) if 0 <= file_size(path) <= MOST_SOURCE_BYTES else None
    return None if text is None else parsed(text)


def file_size(path: str) -> int:
    """Negative for what is no file: reading a pipe would never end."""
    try:
        return os.path.getsize(path) if os.path.isfile(path) else -1
    except OSError:
        return -1


def with_failing_source(report: Report) -> Report:
    """A worker that died could not send the text that its failure refers to."""
    location = report.failure and report.failure.location
    named = [report.script, location.path] if location else [report.script]
    missing = {
        path: source.text for path in named if path not in report.sources and (source := on_disk(path))
    }
    return dataclasses.replace(report, sources=report.sources | missing)


def leading_imports(script: str) -> tuple[str, ...]:
    source = on_disk(script)
    names: list[str] = []
    for statement in source.tree.body if source and source.tree else ():
        match statement:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(str(module), _, 0):
                names.append(module)
            case ast.Expr(ast.Constant()) | ast.ImportFrom():
                pass
            case _:
                break
    return tuple(names)
