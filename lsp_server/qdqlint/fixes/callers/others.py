"""Finds the other scripts of a project that reach a definition in one of this script's modules."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path

from qdqlint.report import Report
from qdqlint.report.yaml_text import is_yaml
from qdqlint.source.files import read_source
from qdqlint.source.text import Source, bound_names, parsed

_ROOT_MARKS = (".git", "pyproject.toml", "setup.py")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_NOT_THE_USERS = ("site-packages", "node_modules", "__pycache__")
_MOST_FOLDERS = 2000
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)


def is_main_block(statement: ast.AST) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


class OtherScripts:
    """Goes by names alone, so it may see a use where there is none, which only costs a longer edit."""

    def __init__(self, report: Report) -> None:
        self._script, self._sources = report.script, report.sources
        others = (path for path in report.sources if path != report.script and not is_yaml(path))
        self._modules = {path: report.sources[path] for path in others}

    def reader_of(self, path: str, function: str) -> str | None:
        """The name of another script that has this function, and that names the config file at `path`."""
        file = Path(path)
        for other, text in self.outside.items():
            is_near = Path(other).parent in (file.parent, Path(self._script).parent)
            if function in text and file.name in text and (is_near or f"{file.parent.name}/" in text):
                return Path(other).name
        return None

    def may_import(self, path: str, name: str) -> bool:
        """Whether any other file, of this run or not, may take that name from the one at `path`."""
        texts = (text for other, text in (self._sources | self.outside).items() if other != path)
        return any(name in text and _imports(text, path) for text in texts)

    def user_of(self, path: str, statement: ast.AST) -> str | None:
        """The name of a file that gets what this top-level statement of `path` defines or changes."""
        if path not in self._modules:
            return None
        reached = set()
        pending = [(path, name) for name in _defined_by(statement, parsed(self._modules[path]))]
        while pending:
            if (found := pending.pop()) in reached:
                continue
            reached.add(found)
            home, name = found
            for other, text in self.outside.items():
                if _imports(text, home) and re.search(rf"\b{re.escape(name)}\b", text):
                    return Path(other).name
            for other, text in self._modules.items():
                source = parsed(text)
                for each in (
                    source.tree.body if (other == home or _imports(text, home)) and source.tree else ()
                ):
                    if name in _mentioned(each):
                        if is_main_block(each):
                            return Path(other).name
                        pending += [(other, own) for own in _defined_by(each, source)]
        return None

    @cached_property
    def outside(self) -> dict[str, str]:
        """The project's files that this run did not load."""
        roots = {_project_of(Path(path).parent) for path in (self._script, *self._modules)}
        outermost = (root for root in roots if not roots & set(root.parents))
        paths = {path for root in outermost for path in _python_files(root)} - {self._script, *self._modules}
        return {
            path: _text(path, os.stat(path).st_mtime_ns) for path in sorted(paths) if os.path.isfile(path)
        }


def _defined_by(statement: ast.AST, source: Source) -> set[str]:
    """A statement that binds nothing, such as `QUANTIZER.set_global(...)`, may change what it names."""
    variables = {name for name, each in source.top_level_names.items() if isinstance(each, _ASSIGNMENTS)}
    stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    assigned = {node.id for node in stored if isinstance(node.ctx, ast.Store)}
    return bound_names(statement) or assigned | (_mentioned(statement) & variables)


def _mentioned(statement: ast.AST) -> set[str]:
    return {getattr(node, field, "") for node in ast.walk(statement) for field in ("id", "attr", "name")}


def _imports(text: str, path: str) -> bool:
    module = Path(path).parent.name if Path(path).stem == "__init__" else Path(path).stem
    statement = (
        rf"\b(?:from\s+[\w.]*|import\s+(?:\([^)]*?|[\w., ]*?)|import_module\(.[\w.]*)\b{re.escape(module)}\b"
    )
    return module in text and bool(re.search(statement, text))


def _project_of(folder: Path) -> Path:
    inside_home = (each for each in (folder, *folder.parents[:-1]) if each != Path.home())
    return next((x for x in inside_home if any((x / mark).exists() for mark in _ROOT_MARKS)), folder)


def _python_files(root: Path) -> Iterator[str]:
    for parent, folders, files in islice(os.walk(root), _MOST_FOLDERS):
        if _ENVIRONMENT_MARKS.isdisjoint([*folders, *files]):
            folders[:] = (name for name in folders if not name.startswith(".") and name not in _NOT_THE_USERS)
            yield from (os.path.join(parent, name) for name in files if name.endswith((".py", ".ipynb")))
        else:
            folders.clear()


@lru_cache(maxsize=4096)
def _text(path: str, modified_ns: int) -> str:
    """A notebook's line ends are escaped."""
    return (read_source(path) or "").replace("\\n", "\n")
