"""The releases of the libraries whose private names we use, against those that the tests run on."""

from __future__ import annotations

import os
import re
import sys

TESTED = {
    "torch": ("2.11", "2.16"),
    "torchao": ("0.17", "0.18"),
    "executorch": ("1.5", "1.6"),
    "llmcompressor": ("0.15", "0.15"),
    "bitsandbytes": ("0.50", "0.50"),
    "modelopt": ("0.49", "0.49"),
}
"""The oldest and the newest series that the tests run on, as `docs/install.md` lists them."""


def described(library: str) -> str:
    """Such as `torchao 0.19.0 (tested: 0.17 to 0.18)`."""
    name = f"{library} {_imported_version(library) or 'of an unknown version'}"
    if library not in TESTED:
        return name
    return f"{name} (tested: {' to '.join(dict.fromkeys(TESTED[library]))})"


def untested() -> list[str]:
    """A sentence for each imported library that lies outside its range."""
    others = [
        f"qdqlint has not been tested with {described(library)}."
        for library, series in _imported_series().items()
        if not series or series > _series(TESTED[library][1])
    ]
    return [*too_old(), *others]


def too_old() -> list[str]:
    """A sentence for each imported library below its range. pip lets it stay, so only we can say so."""
    return [
        f"{library} {_imported_version(library)} is too old: qdqlint needs {TESTED[library][0]} or newer, "
        "and may fail or give wrong figures with this one."
        for library, series in _imported_series().items()
        if series and series < _series(TESTED[library][0])
    ]


def _imported_series() -> dict[str, list[int]]:
    return {library: _series(_imported_version(library)) for library in TESTED if sys.modules.get(library)}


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
