"""The releases of the libraries whose private names we use, against those that the tests run on."""

from __future__ import annotations

import os
import re
import sys

TESTED = {"torch": ("2.11", "2.14"), "torchao": ("0.17", "0.18"), "executorch": ("1.5", "1.5")}
"""The series in `constraints-oldest.txt` and `constraints.txt`."""


def described(library: str) -> str:
    """Such as `torchao 0.19.0 (tested: 0.17 to 0.18)`."""
    name = f"{library} {_imported_version(library) or 'of an unknown version'}"
    if library not in TESTED:
        return name
    return f"{name} (tested: {' to '.join(dict.fromkeys(TESTED[library]))})"


def untested() -> list[str]:
    """A sentence for each imported library that lies outside its range."""
    return [
        f"qdqlint has not been tested with {described(library)}."
        for library, (oldest, newest) in TESTED.items()
        if library in sys.modules
        and not _series(oldest) <= _series(_imported_version(library)) <= _series(newest)
    ]


def _series(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _imported_version(library: str) -> str:
    module = sys.modules.get(library)
    if version := getattr(module, "__version__", None):
        return str(version)
    from importlib.metadata import distributions

    # Only beside the package: a search of `sys.path` would make the script's folder one of its inputs.
    sites = [os.path.dirname(folder) for folder in getattr(module, "__path__", ())]
    return next((found.version for found in distributions(name=library, path=sites)), "")
