"""How one of the user's files gets at the functions of the `qdq_repairs.py` beside it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.code import Code
from qdqlint.fixes.repairing.bundle import MODULE, PACKAGE
from qdqlint.fixes.syntax import unused_name
from qdqlint.report import Report
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.text import Source, bound_names, parsed


class RepairImports:
    """Gives the names that an edit writes into one file, none of which clashes with the user's."""

    def __init__(self, file: EditableFile, module: str) -> None:
        self.file, self._module = file, module
        nodes = file.source.nodes
        self._taken = {name for node in nodes for name in bound_names(node)}
        signatures = (node.args for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
        self._taken.update(x.arg for each in signatures for x in ast.walk(each) if isinstance(x, ast.arg))
        self._statement: ast.ImportFrom | None = None
        self._present: dict[str, str] = {}
        """What that statement calls each function."""
        self._used: dict[str, str] = {}
        self.extend(file.source.top_level_names.values())

    def extend(self, statements: Iterable[ast.AST]) -> None:
        """Takes the first of them that imports repairs as the one to add names to."""
        for each in statements:
            if isinstance(each, ast.ImportFrom) and _names_repairs(each.module or ""):
                self._statement = each
                self._present = {alias.name: alias.asname or alias.name for alias in each.names}
                return

    @property
    def needs_the_file(self) -> bool:
        return not (self._statement and self._statement.module == PACKAGE)

    def fresh(self, wanted: str) -> str:
        self._taken.add(name := unused_name(self.file.source, wanted, self._taken))
        return name

    def imported(self, wanted: Import) -> Code:
        """Under another name where the file has a use for its own."""
        assert wanted.name
        statement = self.file.source.top_level_names.get(wanted.name)
        if isinstance(statement, ast.ImportFrom) and statement.module == wanted.module:
            return Code(wanted.name, (wanted,))
        name = self.fresh(wanted.name)
        return Code(name, (Import(wanted.module, _alias(wanted.name, name)),))

    def function(self, name: str) -> str:
        if name not in self._used:
            is_there = self._present.get(name) or ("*" in self._present and name)
            self._used[name] = is_there or self.fresh(name)
        return self._used[name]

    def original(self, node: ast.expr) -> str:
        """The name in `qdq_repairs.py` of what the file refers to."""
        written = node.attr if isinstance(node, ast.Attribute) else ast.unparse(node)
        return next((name for name, own in self._present.items() if own == written), written)

    def write(self, builder: EditBuilder, above: ast.AST, dropped: Collection[ast.expr] = ()) -> None:
        """`dropped` are the mentions of functions that the edit removes."""
        if not (statement := self._statement):
            needs = (Import(self._module, _alias(*each)) for each in self._used.items())
            builder.use(self.file, Code("", tuple(needs)), above)
            return
        nodes = (node for node in self.file.source.nodes if isinstance(node, ast.Name))
        gone = set(map(ast.unparse, dropped)) - {node.id for node in nodes if node not in dropped}
        names = {name: own for name, own in self._present.items() if own not in gone} | self._used
        if names != self._present and "*" not in names:
            module = "." * statement.level + (statement.module or "")
            line = Import(module, ", ".join(_alias(*each) for each in sorted(names.items())))
            self.file.replace(self.file.source.span(statement), str(line))


def _alias(name: str, own: str) -> str:
    return name if own == name else f"{name} as {own}"


def _names_repairs(module: str) -> bool:
    return module == PACKAGE or module.rpartition(".")[2] == MODULE


def module_beside(file: EditableFile, report: Report, main_module: str | None) -> str:
    """The name under which the file can import its neighbour. `main_module` is what follows `-m`."""
    path = Path(file.path)
    is_relative = any(isinstance(node, ast.ImportFrom) and node.level for node in file.source.nodes)
    if is_relative or path.stem == "__init__":
        return f".{MODULE}"
    if file.path == report.script:
        package = (main_module or "").split(".")[: None if path.stem == "__main__" else -1]
        return ".".join([*filter(None, package), MODULE])
    sources = (parsed(text) for text in report.sources.values() if path.stem in text)
    for name in (name for source in sources for name in _imported_by(source)):
        parts = tuple(name.lstrip(".").split("."))
        if path.with_suffix("").parts[-len(parts) :] == parts:
            return f".{MODULE}" if name.startswith(".") else ".".join([*parts[:-1], MODULE])
    return "." * (str(path.with_name("__init__.py")) in report.sources) + MODULE


def _imported_by(source: Source) -> Iterator[str]:
    """All that may be the name of a module."""
    for node in source.nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (module := "." * node.level + (node.module or ""))
            yield from (f"{module}.{alias.name}" for alias in node.names)
