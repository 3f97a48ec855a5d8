"""Tells installed code, which is neither blamed nor edited, from the user's."""

from __future__ import annotations

import os
import sysconfig

_FOLDERS = frozenset({"site-packages", "dist-packages"})
# Found at import, because `sysconfig` reads files and variables, and the hooks that see those reads call us.
# `site-packages` may itself be a link to a folder of another name.
_ROOTS = tuple(
    os.path.join(os.path.normcase(os.path.realpath(folder)), "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib")),
        os.path.dirname(os.path.dirname(__file__)),
    )
)


def is_installed(path: str) -> bool:
    """Whether it is part of a package, of Python or of qdqlint, as it is spelled or where its links lead."""
    return _lies_in_a_library(path) or _lies_in_a_library(os.path.realpath(path))


def _lies_in_a_library(path: str) -> bool:
    path = os.path.normcase(path)
    return not _FOLDERS.isdisjoint(path.split(os.sep)) or path.startswith(_ROOTS)
