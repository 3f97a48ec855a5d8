"""The files that a dialect edits, and the code that it writes into them."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from qdqlint.report import Location
from qdqlint.source.edits import Editor, FileEdit, Import
from qdqlint.source.imports import add_imports
from qdqlint.source.ranges import call_at
from qdqlint.source.text import Source


class NotEditableError(Exception):
    """The config's source cannot be edited safely. The message says why."""

    def __init__(self, reason: str, snippet: str = "") -> None:
        super().__init__(reason)
        self.snippet = snippet


@dataclass(frozen=True)
class Definition:
    name: str
    code: str
    imports: tuple[Import, ...] = ()


@dataclass(frozen=True)
class Code:
    """An expression, with what it needs at the top of its file."""

    text: str
    needs: tuple[Import | Definition, ...] = field(default=())

    def inside(self, before: str, after: str, *needs: Import | Definition) -> Code:
        return Code(f"{before}{self.text}{after}", (*self.needs, *needs))

    @property
    def snippet(self) -> str:
        """Complete, for pasting."""
        definitions, imports = _sorted_needs(self.needs)
        parts = ["\n".join(sorted(map(str, imports))), *(each.code for each in definitions), self.text]
        return "\n\n".join(filter(None, parts))


def _sorted_needs(needs: Collection[Import | Definition]) -> tuple[list[Definition], set[Import]]:
    definitions = list(dict.fromkeys(each for each in needs if isinstance(each, Definition)))
    imports = {each for each in needs if isinstance(each, Import)}
    return definitions, imports.union(*(each.imports for each in definitions))


class Workspace:
    """`move` carries a location of the report to the text that `source` gives."""

    def __init__(
        self, source: Callable[[str], Source | None], move: Callable[[Location], Location | None]
    ) -> None:
        self._source = source
        self._move = move
        self._editors: dict[str, Editor] = {}
        self._needs: dict[Editor, list[Import | Definition]] = {}
        self._first_use: dict[Editor, ast.stmt] = {}

    def editor(self, path: str) -> Editor:
        if path not in self._editors:
            source = self._source(path)
            if source is None or source.tree is None:
                raise NotEditableError(f"{path} cannot be read as Python")
            self._editors[path] = Editor(path, source)
        return self._editors[path]

    def call(self, location: Location | None, names: Collection[str] = ()) -> tuple[Editor, ast.Call] | None:
        moved = location and self._move(location)
        if not moved:
            return None
        editor = self.editor(moved.path)
        call = call_at(editor.source, moved, names)
        return (editor, call) if call else None

    def assignment(self, location: Location | None) -> tuple[Editor, ast.Assign] | None:
        moved = location and self._move(location)
        if not moved:
            return None
        editor = self.editor(moved.path)
        found = [node for node in editor.source.nodes_on(moved.line) if isinstance(node, ast.Assign)]
        return (editor, found[0]) if len(found) == 1 else None

    def use(self, editor: Editor, code: Code, above: ast.AST) -> str:
        """The text of `code`, whose needs will be met ahead of the top-level statement around `above`."""
        self._needs.setdefault(editor, []).extend(code.needs)
        statement = editor.top_level(above)
        self._first_use[editor] = min(
            statement, self._first_use.get(editor, statement), key=lambda each: each.lineno
        )
        return code.text

    def finish(self) -> list[FileEdit]:
        for editor, needs in self._needs.items():
            above = self._first_use[editor]
            fresh = [each for each in needs if isinstance(each, Import) or not editor.binding(each.name)]
            definitions, imports = _sorted_needs(fresh)
            with editor.ahead():
                add_imports(editor, imports, above)
                editor.add_definitions([each.code for each in definitions], above)
        return [
            _encodable(edit, each.source) for each in self._editors.values() if (edit := each.finish()).edits
        ]


def _encodable(edit: FileEdit, source: Source) -> FileEdit:
    """Strings are escaped, but a name cannot be, and an editor may save a `?` for what an encoding lacks."""
    added = "\n".join(each.text for each in edit.edits)
    try:
        added.encode(source.encoding)
    except UnicodeEncodeError as error:
        reason = f"{os.path.basename(edit.path)} is in {source.encoding}, which has no {added[error.start]!r}"
        raise NotEditableError(reason, added.strip()) from None
    return edit
