"""Collects the edits of one fix, in all the files that it touches."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Collection, Iterator
from keyword import iskeyword
from operator import attrgetter
from pathlib import Path

from qdqlint.fixes.aliases import respelled
from qdqlint.fixes.code import ORIGINAL, Code, Definition, Need, UserFunction, split_needs
from qdqlint.fixes.syntax import top_level_statement
from qdqlint.report import Location
from qdqlint.report.yaml_text import is_yaml
from qdqlint.source.edits import EditableFile, FileEdit, Import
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


FoundCall = tuple[EditableFile, ast.Call]


class EditBuilder:
    """Finds a report's locations in today's text, and collects the changes that are made there.

    `source` gives a file's text, and `move` carries a location from the text that ran to that text.
    """

    def __init__(
        self, source: Callable[[str], Source | None], move: Callable[[Location], Location | None]
    ) -> None:
        self._source = source
        self._move = move
        self._files: dict[str, EditableFile] = {}
        self._needs: dict[EditableFile, list[Need]] = {}
        self._first_use: dict[EditableFile, ast.stmt] = {}
        self.skips_repairs_file = False
        """For an edit that is only described, since that file takes a tenth of a second to make."""
        self.read: dict[str, Source | None] = {}
        """The texts that the result depends on."""

    def source(self, path: str) -> Source | None:
        """None for a file that does not exist."""
        self.read[path] = self._source(path)
        return self.read[path]

    def file(self, path: str) -> EditableFile:
        if not (file := self.any_file(path)).source.is_python:
            raise NotEditableError(f"{Path(path).name} cannot be read as YAML, or has changed since the run")
        return file

    def any_file(self, path: str) -> EditableFile:
        """Also one of YAML."""
        if path not in self._files:
            source = self.source(path)
            if source is None or (source.is_python and source.tree is None):
                raise NotEditableError(f"{path} cannot be read{'' if is_yaml(path) else ' as Python'}")
            self._files[path] = EditableFile(path, source)
        return self._files[path]

    def moved(self, location: Location | None) -> Location | None:
        """None for a line that is gone."""
        if location:
            self.source(location.path)
        return location and self._move(location)

    def call(self, location: Location | None, names: Collection[str] = ()) -> FoundCall | None:
        """`names` choose among a line's calls, where only the line is known."""
        if not (moved := self.moved(location)):
            return None
        file = self.file(moved.path)
        call = call_at(file.source, moved, names)
        return (file, call) if call else None

    def use(self, file: EditableFile, code: Code, above: ast.AST) -> str:
        """The text of `code`, whose needs will be met ahead of the top-level statement around `above`."""
        statement = top_level_statement(file.source, above)
        code = respelled(code, file.source, statement)
        needs = (import_of(each, file) if isinstance(each, UserFunction) else each for each in code.needs)
        self._needs.setdefault(file, []).extend(filter(None, needs))
        self._first_use[file] = min(statement, self._first_use.get(file, statement), key=attrgetter("lineno"))
        return code.text

    def wrap(self, file: EditableFile, node: ast.expr, code: Code, above: ast.AST | None = None) -> None:
        """Puts `code` in the place of `node`, whose own text stays where `code` has `ORIGINAL`."""
        before, is_kept, after = self.use(file, code, above or node).partition(ORIGINAL.text)
        if is_kept:
            file.surround(node, before, after)
        else:
            file.replace(file.source.span(node), before)

    def insert(self, file: EditableFile, statement: ast.stmt, code: Code, after: bool = False) -> None:
        """Adds statements beside one that has its lines to itself."""
        (file.add_after if after else file.add_before)(statement, self.use(file, code, statement))

    def finish(self) -> list[FileEdit]:
        for file, needs in self._needs.items():
            above, bound = self._first_use[file], file.source.top_level_names
            missing = [each for each in needs if not (isinstance(each, Definition) and each.name in bound)]
            definitions, imports = split_needs(missing)
            with file.ahead():
                add_imports(file, imports, above)
                file.add_definitions([each.code for each in definitions], above)
        return [edit for edit in map(_encodable_edit, self._files.values()) if edit.edits]


def import_of(function: UserFunction, file: EditableFile) -> Import | None:
    home, here = function.file, Path(file.path)
    if home == here:
        return None
    parts = home.relative_to(here.parent).with_suffix("").parts if home.is_relative_to(here.parent) else ()
    if not parts or not all(part.isidentifier() and not iskeyword(part) for part in parts):
        raise NotEditableError(f"{home.name} cannot be imported from {here.name}", function.usage)
    return Import(".".join(parts), function.name)


def _encodable_edit(file: EditableFile) -> FileEdit:
    """Strings are escaped, but a name cannot be, and an editor may save a `?` for what an encoding lacks."""
    edit, encoding = file.finish(), file.source.encoding
    added = "\n".join(each.text for each in edit.edits)
    try:
        added.encode(encoding)
    except UnicodeEncodeError as error:
        reason = f"{Path(file.path).name} is in {encoding}, which has no {added[error.start]!r}"
        raise NotEditableError(reason, added.strip()) from None
    return edit
