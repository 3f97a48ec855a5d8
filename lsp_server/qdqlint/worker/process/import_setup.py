"""Finds user code that sets the environment or the import path for libraries that load later.

A warm worker has loaded its libraries already, so such a script needs a new interpreter.
`is_changed_by_script` decides that from the text, before anything runs, and `ImportSetupWatcher` sees what
the text did not show.
"""

from __future__ import annotations

import ast
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from typing import Any

from qdqlint.report import Failure, Location
from qdqlint.report.messages import ImportSetup, Request
from qdqlint.report.size_limits import MOST_SOURCE_BYTES
from qdqlint.worker.capture.file_hooks import file_hooks_off
from qdqlint.worker.capture.patching import observe
from qdqlint.worker.capture.usercode import is_user_file, real_path, stack, user_location
from qdqlint.worker.process import preload

_CHANGES_IMPORTS = re.compile(
    r"sys\.path\b|sys\.modules\b|addsitedir|putenv|load_dotenv"
    r"|environ\s*(\[[^]]*\]\s*=(?!=)|\|=|\.\s*(setdefault|update|pop)\b)"
)
_ACTS_FOR_ITS_CALLER = sys.stdlib_module_names | {"dotenv", "qdqlint"}


def is_changed_by_script(request: Request) -> bool:
    """Reads the files that ran before the first conversion last time, and those that they import."""
    earlier = request.earlier_setup
    if earlier and earlier.steers_imports:
        return True
    script, module = request.script, request.module
    entry_files = _user_files_of(f"{module}.__main__", script, request) if module else [script]
    waiting = [*(earlier.files if earlier else ()), *entry_files]
    seen: set[str] = set()
    while waiting:
        if (path := real_path(waiting.pop())) in seen:
            continue
        seen.add(path)
        source = _source_of(path, request)
        if _CHANGES_IMPORTS.search(source):
            return True
        # An import in a function or a branch may never run. An earlier run has shown which do.
        for name in _imports_in(source, only_certain=earlier is not None):
            waiting += _user_files_of(name, path, request)
    return False


class ImportSetupWatcher:
    """Notes what user code really changes, for the next run, and for this one if libraries were preloaded."""

    def __init__(self, request: Request, is_early: Callable[[], bool]) -> None:
        """`is_early` says that the script has converted nothing yet."""
        self._request = request
        self._is_early = is_early
        self._environment = dict(os.environ)
        self._path = [preload.first_on_path(request), *sys.path]
        self._early_files: tuple[str, ...] = ()
        self._change: tuple[str, Location | None] | None = None

    def start(self) -> None:
        observe(os, "putenv", self._set_variable)
        observe(os, "unsetenv", self._set_variable)

    def note_files(self, paths: Iterable[str]) -> None:
        """All the user files that have begun to run."""
        if self._is_early():
            self._early_files = tuple(paths)
        self.check_path()

    def check_path(self) -> None:
        added = [each for each in sys.path if isinstance(each, str) and each not in self._path]
        with file_hooks_off():
            for folder in added:
                if not self._change and (name := _library_hidden_by(folder, self._path)):
                    self._change = f"put another `{name}` on the import path", None

    @property
    def setup(self) -> ImportSetup:
        return ImportSetup(self._early_files, steers_imports=self._change is not None)

    @property
    def failure(self) -> Failure | None:
        if not (self._change and self._request.warm):
            return None
        with file_hooks_off():
            if preload.holds_only(_first_imports(self._request)):
                return None
        what, location = self._change
        message = (
            f"The script {what} after qdqlint had imported its libraries ahead of it, so this run may differ "
            "from a plain one. Run it again: it then gets a new interpreter."
        )
        return Failure("environment", message, location)

    def _set_variable(self, name: Any, value: Any = None) -> None:
        name, value = os.fsdecode(name), None if value is None else os.fsdecode(value)
        is_changed = value != self._environment.get(name)
        if is_changed and not self._change and self._is_early() and _is_users_call():
            self._change = f"changed the variable {name}", user_location()


def _is_users_call() -> bool:
    for frame in stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            return True
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _ACTS_FOR_ITS_CALLER:
            break
    return False


def _library_hidden_by(folder: str, first_path: list[str]) -> str | None:
    try:
        names = {entry.partition(".")[0] for entry in os.listdir(folder or ".")}
    except OSError:  # Python skips such an entry too.
        return None
    for name in sorted(names & sys.modules.keys() - {"__main__"}):
        then, now = PathFinder.find_spec(name, first_path), PathFinder.find_spec(name)
        if then and now and then.origin and now.origin and real_path(then.origin) != real_path(now.origin):
            return name
    return None


def _first_imports(request: Request) -> set[str]:
    """The libraries that a new interpreter too would load before any other line of the user's."""
    names: set[str] = set()
    for statement in () if request.module else parsed(_source_of(real_path(request.script), request)).body:
        imported = list(names_imported_by(statement))
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not (imported or is_docstring):
            break
        if any(_user_files_of(name, request.script, request) for name in imported):
            break
        names.update(imported)
    return names


def _source_of(path: str, request: Request) -> str:
    """Empty for what cannot be read: the script will meet that itself, on its own line."""
    for edited, text in request.edited_sources.items():
        if real_path(edited) == path:
            return text
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MOST_SOURCE_BYTES:
            return ""
        with open(path, "rb") as file:
            return importlib.util.decode_source(file.read())
    except (OSError, SyntaxError, UnicodeError, LookupError):
        return ""


def parsed(source: str) -> ast.Module:
    """Empty for a text that will not run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The run gives them.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


@lru_cache(maxsize=1024)
def _imports_in(source: str, only_certain: bool) -> frozenset[str]:
    tree = parsed(source)
    nodes = _certain(tree.body) if only_certain else ast.walk(tree)
    return frozenset(name for node in nodes for name in names_imported_by(node))


def _certain(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        yield from _certain(statement.body) if isinstance(statement, ast.Try | ast.With) else (statement,)


def names_imported_by(node: ast.AST) -> Iterator[str]:
    """Relative names keep their dots. What follows `from a import` may be a module too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield (parent := "." * node.level + (node.module or ""))
        yield from (f"{parent}{'.' if node.module else ''}{alias.name}" for alias in node.names)


def _user_files_of(name: str, importer: str, request: Request) -> list[str]:
    """The module's and its packages', found without importing any."""
    relative = name.lstrip(".")
    parts = relative.split(".") if relative else []
    if level := len(name) - len(relative):
        folders = [os.path.normpath(os.path.join(importer, *[os.pardir] * level))]
    else:
        folders = [preload.first_on_path(request), *_folders_with(parts[0])]
    stems = (os.path.join(folder, *parts[: depth + 1]) for folder in folders for depth in range(len(parts)))
    files = (file for stem in stems for file in (f"{stem}.py", os.path.join(stem, "__init__.py")))
    return [file for file in files if os.path.isfile(file) and is_user_file(file)]


def _folders_with(name: str) -> list[str]:
    """Where the interpreter finds this top-level name. What a worker has imported is not the user's."""
    try:
        spec = None if name in sys.modules else importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return [os.path.dirname(place) for place in places or () if os.path.isabs(place)]
