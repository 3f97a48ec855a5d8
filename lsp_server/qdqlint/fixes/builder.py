"""Collects the edits of one fix, in all the files that it touches."""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from keyword import iskeyword
from pathlib import Path

from qdqlint.fixes.code import ORIGINAL, Code, Definition, Need, UserFunction, split_needs
from qdqlint.report import Location
from qdqlint.source.edits import Editor, FileEdit, Import
from qdqlint.source.imports import add_imports
from qdqlint.source.ranges import call_at
from qdqlint.source.text import Source


class NotEditableError(Exception):
    """A fix cannot be written safely. The message says why, and `snippet` is code for the user to paste."""

    def __init__(self, reason: str, snippet: str = "") -> None:
        super().__init__(reason)
        self.snippet = snippet


@contextlib.contextmanager
def or_paste(code: Callable[[], Code]) -> Iterator[None]:
    """A `NotEditableError` from the block gets `code` as its snippet."""
    try:
        yield
    except NotEditableError as error:
        raise NotEditableError(str(error), code().snippet) from None


class EditBuilder:
    """Finds a report's locations in today's text, and collects the changes that are made there.

    `source` gives a file's text, and `move` carries a location from the text that ran to that text.
    """

    def __init__(
        self, source: Callable[[str], Source | None], move: Callable[[Location], Location | None]
    ) -> None:
        self._source = source
        self._move = move
        self._editors: dict[str, Editor] = {}
        self._needs: dict[Editor, list[Need]] = {}
        self._first_use: dict[Editor, ast.stmt] = {}
        self.read: dict[str, Source | None] = {}
        """The texts that the result depends on."""

    def editor(self, path: str) -> Editor:
        if path not in self._editors:
            source = self.read[path] = self._source(path)
            if source is None or source.tree is None:
                raise NotEditableError(f"{path} cannot be read as Python")
            self._editors[path] = Editor(path, source)
        return self._editors[path]

    def moved(self, location: Location | None) -> Location | None:
        """None for a line that is gone."""
        if location:
            self.read[location.path] = self._source(location.path)
        return location and self._move(location)

    def call(self, location: Location | None, names: Collection[str] = ()) -> tuple[Editor, ast.Call] | None:
        """`names` choose among a line's calls, where only the line is known."""
        if not (moved := self.moved(location)):
            return None
        editor = self.editor(moved.path)
        call = call_at(editor.source, moved, names)
        return (editor, call) if call else None

    def use(self, editor: Editor, code: Code, above: ast.AST) -> str:
        """The text of `code`, whose needs will be met ahead of the top-level statement around `above`."""
        for need in code.needs:
            met = _import_of(need, Path(editor.path)) if isinstance(need, UserFunction) else need
            self._needs.setdefault(editor, []).extend([met] if met else [])
        statement = editor.top_level(above)
        self._first_use[editor] = min(
            statement, self._first_use.get(editor, statement), key=lambda each: each.lineno
        )
        return code.text

    def wrap(self, editor: Editor, node: ast.expr, code: Code, above: ast.AST | None = None) -> None:
        """Puts `code` in the place of `node`, whose own text stays where `code` has `ORIGINAL`."""
        before, is_kept, after = self.use(editor, code, above or node).partition(ORIGINAL.text)
        if is_kept:
            editor.surround(node, before, after)
        else:
            editor.replace(editor.source.span(node), before)

    def insert(self, editor: Editor, statement: ast.stmt, code: Code, after: bool = False) -> None:
        """Adds statements beside one that has its lines to itself."""
        (editor.add_after if after else editor.add_before)(statement, self.use(editor, code, statement))

    def finish(self) -> list[FileEdit]:
        for editor, needs in self._needs.items():
            above = self._first_use[editor]
            missing = [
                each for each in needs if not (isinstance(each, Definition) and editor.binding(each.name))
            ]
            definitions, imports = split_needs(missing)
            with editor.ahead():
                add_imports(editor, imports, above)
                editor.add_definitions([each.code for each in definitions], above)
        return [
            _encodable(edit, each.source) for each in self._editors.values() if (edit := each.finish()).edits
        ]


def _import_of(function: UserFunction, here: Path) -> Import | None:
    home = function.file
    if home == here:
        return None
    parts = home.relative_to(here.parent).with_suffix("").parts if home.is_relative_to(here.parent) else ()
    if not parts or not all(part.isidentifier() and not iskeyword(part) for part in parts):
        raise NotEditableError(f"{home.name} cannot be imported from {here.name}", function.usage)
    return Import(".".join(parts), function.name)


def _encodable(edit: FileEdit, source: Source) -> FileEdit:
    """Strings are escaped, but a name cannot be, and an editor may save a `?` for what an encoding lacks."""
    added = "\n".join(each.text for each in edit.edits)
    try:
        added.encode(source.encoding)
    except UnicodeEncodeError as error:
        reason = f"{os.path.basename(edit.path)} is in {source.encoding}, which has no {added[error.start]!r}"
        raise NotEditableError(reason, added.strip()) from None
    return edit
