"""Finds the scripts that use a file, from the project's text alone. Nothing is run."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from qdqlint.report.yaml_text import is_yaml
from qdqlint.session.disk import on_disk
from qdqlint.session.freshness.ignored import IgnoredChanges
from qdqlint.source.entry_points import conversion_lines
from qdqlint.source.text import Source, bound_names

_MOST_FILES = 5000
_SCRIPT_SUFFIXES = (".py", ".pyw", "")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class ScriptSearch:
    """One look at the Python files under `root`. A *program* is a file that does more than define names."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._source = cache(on_disk)
        self._imports = cache(self._imported_by)

    def is_script_by_itself(self, path: str) -> bool:
        """Whether its own text shows that it quantizes when it is run, so that no search is needed."""
        source = self._source(path)
        return bool(source and not is_yaml(path) and conversion_lines(source) and _acts(source, set()))

    def scripts_for(self, path: str) -> list[str]:
        """The file itself, or the programs that use it, nearest first. Those that quantize go before all."""
        if self._is_program(path) and self.quantizes(path):
            return [path]
        users = [each for each in self._users(path) if self._is_program(each)]
        found = list(filter(self.quantizes, users)) or ([path] if self._is_program(path) else users)
        if not found and Path(path).suffix in _SCRIPT_SUFFIXES and not _defined(self._source(path)):
            return [path]  # Its imports may do the work.
        return sorted(found, key=lambda each: (-len(os.path.commonpath([path, each])), each))

    def _is_program(self, path: str) -> bool:
        if Path(path).suffix not in _SCRIPT_SUFFIXES:
            return False
        if not (source := self._source(path)) or not source.tree:
            return True  # Its run will say what is wrong with it.
        own = (node for node in source.tree.body if any(self._targets(path, node)))
        return _acts(source, {name for node in own for name in bound_names(node)})

    def quantizes(self, path: str) -> bool:
        """Whether it has a quantization call that we know, or imports a file that has one."""
        reached = [path]
        for each in reached:
            if conversion_lines(self._source(each)):
                return True
            reached += [target for target in self._imports(each) if target not in reached]
        return False

    def _users(self, path: str) -> list[str]:
        """Also through other files."""
        reached = [path]
        for used in reached:
            reached += [each for each in self._files if each not in reached and self._uses(each, used)]
        return reached[1:]

    def _uses(self, path: str, used: str) -> bool:
        """Only a file that has the name in its text is parsed."""
        if not (source := self._source(path)):
            return False
        if is_yaml(used):
            return os.path.basename(used) in source.text
        return _module_parts(used)[-1] in source.text and used in self._imports(path)

    def _imported_by(self, path: str) -> set[str]:
        source = self._source(path)
        return {target for node in (source.nodes if source else ()) for target in self._targets(path, node)}

    def _targets(self, path: str, node: ast.AST) -> Iterator[str]:
        """The project's files that a statement imports, with the packages above them."""
        match node:
            case ast.Import(aliases):
                names, level = [each.name for each in aliases], 0
            case ast.ImportFrom(module, aliases, level):
                names = [".".join(filter(None, (module, each.name))) for each in aliases]
            case _:
                return
        for parts in (tuple(name.split(".")) for name in names):
            for length in range(1, len(parts) + 1):
                yield from self._resolved(Path(path), parts[:length], level)

    def _resolved(self, importer: Path, parts: tuple[str, ...], level: int) -> list[str]:
        """Beside the importer or above it, or else in any folder that could be on `sys.path`."""
        named = (each for each in self._by_name.get(parts[-1], ()) if each[0][-len(parts) :] == parts)
        by_folder = {Path(*whole[: -len(parts)]): file for whole, file in named}
        folders = list(importer.parents)[level - 1 : level] if level else importer.parents
        if near := next((by_folder[each] for each in folders if each in by_folder), None):
            return [near]
        if level or parts[0] in sys.stdlib_module_names:
            return []
        return [file for folder, file in by_folder.items() if not (folder / "__init__.py").exists()]

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[tuple[str, ...], str]]]:
        found: dict[str, list[tuple[tuple[str, ...], str]]] = {}
        for file in self._files:
            parts = _module_parts(file)
            found.setdefault(parts[-1], []).append((parts, file))
        return found

    @cached_property
    def _files(self) -> list[str]:
        return list(islice(self._walk(), _MOST_FILES))

    def _walk(self) -> Iterator[str]:
        ignored = IgnoredChanges(self._root, (), self._root)
        for folder, subfolders, names in islice(os.walk(self._root), _MOST_FILES):
            kept = (x for x in subfolders if not ignored.is_tool_folder(os.path.join(folder, x), True))
            subfolders[:] = sorted(kept)
            yield from (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py"))


def _module_parts(path: str) -> tuple[str, ...]:
    file = Path(path)
    return file.parent.parts if file.name == "__init__.py" else file.with_suffix("").parts


def _defined(source: Source | None) -> set[str]:
    body = source.tree.body if source and source.tree else ()
    return {node.name for node in body if isinstance(node, _DEFINITIONS)}


def _acts(source: Source, imported: set[str]) -> bool:
    """Beside definitions, an assignment counts only if it converts, or calls on them or on `imported`."""
    defined = _defined(source)
    own, converting = defined | imported, set(conversion_lines(source))

    def uses_own(call: ast.Call) -> bool:
        names = (node.id for node in ast.walk(call) if isinstance(node, ast.Name))
        return not defined or call.lineno in converting or not own.isdisjoint(names)

    def acts(statement: ast.AST) -> bool:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Pass():
                return False
            case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
                return False
            case ast.Assign() | ast.AnnAssign():
                return any(isinstance(node, ast.Call) and uses_own(node) for node in ast.walk(statement))
            case ast.If() | ast.Try() | ast.ExceptHandler():
                inner = ast.iter_child_nodes(statement)
                return any(acts(node) for node in inner if not isinstance(node, ast.expr))
        return True

    return any(map(acts, source.tree.body if source.tree else ()))
