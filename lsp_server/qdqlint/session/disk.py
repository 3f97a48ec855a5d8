"""The user's source files as they are saved, whatever an editor holds."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

from qdqlint.report import Report
from qdqlint.source.files import read_source
from qdqlint.source.text import Source
from qdqlint.source.yaml_source import source_of

Texts = Callable[[str], Source | None]
"""The current text of a file: the editor's where it is open, else the disk's."""


def on_disk(path: str) -> Source | None:
    text = read_source(path) if os.path.isfile(path) else None  # Reading a pipe would never end.
    return None if text is None else source_of(path, text)


def with_failing_source(report: Report) -> Report:
    """A worker that died could not send the text that its failure refers to."""
    location = report.failure and report.failure.location
    named = [report.script, location.path] if location else [report.script]
    missing = {
        path: source.text for path in named if path not in report.sources and (source := on_disk(path))
    }
    return dataclasses.replace(report, sources=report.sources | missing)
