"""Files as the editor has them, and their URIs and positions."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from lsprotocol import types

from qdqlint.server.buffer import Buffer
from qdqlint.server.uris import FolderUris, path_of
from qdqlint.session.disk import on_disk
from qdqlint.source.text import Position, Source, Span
from qdqlint.source.yaml_source import new_source

_BOM = "\ufeff"


@dataclass(frozen=True, slots=True)
class _Open:
    uri: str
    source: Source
    version: int


class Documents:
    """Gives a file's current text and its URI, and converts positions to and from the editor's.

    `units` measures a string in the negotiated encoding.
    """

    def __init__(self, units: Callable[[str], int]) -> None:
        self._units = units
        self._open: dict[str, list[_Open]] = {}
        """A file may be open through several links. The one last typed in comes first, and counts."""
        self._buffers: dict[str, Buffer] = {}
        self._after_a_bom: WeakSet[Source] = WeakSet()
        """Most editors keep a BOM to themselves. One that sends it also counts it in its columns."""
        self.folder_uris = FolderUris()

    def open(self, uri: str, text: str, version: int) -> None:
        self._buffers[uri] = Buffer(text, self._units)
        self.folder_uris.learn(uri.rpartition("/")[0])
        self._update(uri, text, version)

    def change(self, uri: str, changes: Sequence[types.TextDocumentContentChangeEvent], version: int) -> None:
        if uri not in self._buffers:  # An editor has to open a file first, but the disk is a fair guess.
            source = on_disk(path_of(uri) or "")
            self._buffers[uri] = Buffer(source.text if source else "", self._units)
        for change in changes:
            self._buffers[uri].apply(change)
        self._update(uri, self._buffers[uri].text, version)

    def _update(self, uri: str, text: str, version: int) -> None:
        if path := path_of(uri):
            source = new_source(path, text.removeprefix(_BOM))
            if text.startswith(_BOM):
                self._after_a_bom.add(source)
            others = (each for each in self._open.get(path, ()) if each.uri != uri)
            self._open[path] = [_Open(uri, source, version), *others]

    def close(self, uri: str) -> None:
        self._buffers.pop(uri, None)
        left = {path: [each for each in links if each.uri != uri] for path, links in self._open.items()}
        self._open = {path: links for path, links in left.items() if links}

    def source(self, path: str) -> Source | None:
        return self._open[path][0].source if path in self._open else on_disk(path)

    def find(self, uri: str) -> tuple[str, Source | None]:
        """A document's path and text. The path is empty if it is no file."""
        path = path_of(uri) or ""
        return path, self.source(path)

    def is_open(self, path: str) -> bool:
        return path in self._open

    def from_lsp(self, source: Source, position: types.Position) -> Position:
        line = source.line(position.line + 1)
        character = position.character - self._hidden_units(source, position.line + 1)
        column = bisect.bisect_left(range(len(line)), character, key=lambda end: self._units(line[:end]))
        return Position(position.line + 1, column)

    def location(self, path: str, source: Source | None, span: Span) -> types.Location:
        return types.Location(self.uri(path), self.range(source, span))

    def uri(self, path: str) -> str:
        return self._open[path][0].uri if path in self._open else self.folder_uris.uri(path)

    def uris(self, path: str) -> list[str]:
        """All under which the editor has the text that counts."""
        links = self._open.get(path, [])
        return [each.uri for each in links if each.source.text == links[0].source.text] or [self.uri(path)]

    def version(self, path: str) -> int | None:
        return self._open[path][0].version if path in self._open else None

    def position(self, source: Source | None, position: Position) -> types.Position:
        before = source.line(position.line)[: position.column] if source else ""
        character = len(before) if before.isascii() else self._units(before)
        return types.Position(position.line - 1, character + self._hidden_units(source, position.line))

    def _hidden_units(self, source: Source | None, line: int) -> int:
        return self._units(_BOM) if line == 1 and source in self._after_a_bom else 0

    def range(self, source: Source | None, span: Span) -> types.Range:
        return types.Range(self.position(source, span.start), self.position(source, span.end))
