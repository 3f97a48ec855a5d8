"""Files as the editor has them, and their URIs and positions."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lsprotocol import types
from pygls.uris import to_fs_path

from qdqlint.server.buffer import Buffer
from qdqlint.session.session import on_disk
from qdqlint.source.text import Position, Source, Span


@dataclass(frozen=True, slots=True)
class _Open:
    uri: str
    source: Source
    version: int


def path_of(uri: str) -> str | None:
    """Links are resolved, as they are in reports. None for what is not a file."""
    path = to_fs_path(uri) if uri.startswith("file:") else None
    return os.path.realpath(path) if path else None


class Documents:
    """`units` gives the function that measures a string in the negotiated encoding."""

    def __init__(self, units: Callable[[], Callable[[str], int]]) -> None:
        self._units = units
        self._open: dict[str, _Open] = {}
        self._buffers: dict[str, Buffer] = {}

    def open(self, uri: str, text: str, version: int) -> None:
        self._buffers[uri] = Buffer(text, self._units())
        self._update(uri, text, version)

    def change(self, uri: str, changes: Sequence[types.TextDocumentContentChangeEvent], version: int) -> None:
        if uri not in self._buffers:  # An editor has to open a file first, but the disk is a fair guess.
            source = on_disk(path_of(uri) or "")
            self._buffers[uri] = Buffer(source.text if source else "", self._units())
        for change in changes:
            self._buffers[uri].apply(change)
        self._update(uri, self._buffers[uri].text, version)

    def _update(self, uri: str, text: str, version: int) -> None:
        if path := path_of(uri):
            self._open[path] = _Open(uri, Source(text.removeprefix("\ufeff")), version)

    def close(self, uri: str) -> None:
        self._buffers.pop(uri, None)
        self._open.pop(path_of(uri) or "", None)

    def source(self, path: str) -> Source | None:
        return self._open[path].source if path in self._open else on_disk(path)

    def is_open(self, path: str) -> bool:
        return path in self._open

    def column(self, source: Source, position: types.Position) -> int:
        """In code points."""
        line, units = source.line(position.line + 1), self._units()
        return bisect.bisect_left(range(len(line)), position.character, key=lambda end: units(line[:end]))

    def location(self, path: str, span: Span) -> types.Location:
        return types.Location(self.uri(path), self.range(self.source(path), span))

    def uri(self, path: str) -> str:
        return self._open[path].uri if path in self._open else Path(path).as_uri()

    def version(self, path: str) -> int | None:
        return self._open[path].version if path in self._open else None

    def position(self, source: Source | None, position: Position) -> types.Position:
        before = source.line(position.line)[: position.column] if source else ""
        return types.Position(position.line - 1, len(before) if before.isascii() else self._units()(before))

    def range(self, source: Source | None, span: Span) -> types.Range:
        return types.Range(self.position(source, span.start), self.position(source, span.end))
