"""What a protected run may use where the system cannot refuse its writes."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator

from qdqlint.report import Location
from qdqlint.report.messages import Allowlist
from qdqlint.worker.capture.usercode import files_of_module, is_project_file
from qdqlint.worker.process.import_setup import names_imported_by, parsed

RAISES_FOR_THE_SCRIPT = True
_REDIRECTED = frozenset(
    {"executorch", "numpy", "PIL", "qdqlint", "safetensors", "timm", "torch", "torchao", "torchvision"}
    | {"bitsandbytes", "compressed_tensors", "llmcompressor", "modelopt", "transformers"}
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


def check_program(allowlist: Allowlist | None, program: str) -> None:
    if allowlist and program not in allowlist.programs:
        raise NotAllowedError(f"`{program}`")


def check_source(allowlist: Allowlist, path: str, source: str) -> None:
    for name, line in _imports(source):
        if name not in _REDIRECTED and name not in allowlist.libraries and _is_library(name):
            raise NotAllowedError(f"`{name}`", Location(path, line))


def _imports(source: str) -> Iterator[tuple[str, int]]:
    """The top-level name and the line of each absolute import."""
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            packages = (name.partition(".")[0] for name in names_imported_by(node))
            yield from ((package, node.lineno) for package in packages if package)


def _is_library(name: str) -> bool:
    """A module of the user's is checked itself, when it is compiled."""
    return not all(file.endswith(".py") and is_project_file(file) for file in files_of_module(name))
