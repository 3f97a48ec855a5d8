"""What a protected run may use where the system cannot refuse its writes."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator

from qdqlint.report import Location
from qdqlint.report.messages import Allowlist
from qdqlint.worker.capture.usercode import is_user_file

RAISES_FOR_THE_SCRIPT = True
_REDIRECTED = frozenset(
    {"executorch", "numpy", "PIL", "qdqlint", "safetensors", "timm", "torch", "torchao", "torchvision"}
    | {"transformers"}
    | sys.stdlib_module_names - {"ctypes", "dbm", "readline", "shelve"}
)
"""These save through Python, or through the functions in `native_io`."""


class NotAllowedError(PermissionError):
    """The script is about to use something that may write, and that the user's own run did not use."""

    def __init__(self, what: str, location: Location | None = None) -> None:
        super().__init__(f"this system cannot keep {what} from writing your files")
        self.location = location


def allowlist_of(sources: Iterable[str], programs: Iterable[str]) -> Allowlist:
    libraries = {name for source in sources for name, _ in _imports(source)}
    return Allowlist(tuple(sorted(libraries - _REDIRECTED)), tuple(programs))


def check_program(allowlist: Allowlist, program: str) -> None:
    if program not in allowlist.programs:
        raise NotAllowedError(f"`{program}`")


def check_source(allowlist: Allowlist, path: str, source: str) -> None:
    for name, line in _imports(source):
        if name not in _REDIRECTED and name not in allowlist.libraries and _is_library(name):
            raise NotAllowedError(f"`{name}`", Location(path, line))


def _imports(source: str) -> Iterator[tuple[str, int]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It will not run.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0], node.lineno


def _is_library(name: str) -> bool:
    """A module of the user's is checked itself, when it is compiled."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    if spec is None:
        return False
    folders = spec.submodule_search_locations or ()
    places = [spec.origin] if spec.origin else [f"{folder}/.py" for folder in folders]
    return not all(place.endswith(".py") and is_user_file(place) for place in places)
