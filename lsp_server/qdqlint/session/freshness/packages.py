"""Notices that an interpreter's packages changed, without starting it, or that qdqlint itself did."""

from __future__ import annotations

import hashlib
import os
from functools import cache
from pathlib import Path

import qdqlint
from qdqlint.report.stamps import digest, file_stamp

_SITES = ("lib*/python3*/*-packages", "local/lib/python3*/*-packages", "Lib/site-packages")


def packages_stamp(python: str) -> str:
    """A distribution's folder has its version in its name."""
    folder = Path(python).parent
    prefixes = (folder.parent, folder, Path(os.path.expanduser("~/.local")))
    sites = sorted(site for prefix in prefixes for pattern in _SITES for site in prefix.glob(pattern))
    return digest("\n".join(file_stamp(str(path)) for path in (python, *sites)))


@cache
def own_code_stamp() -> str:
    """By content, so that the extension's copy of qdqlint shares results with an installed one."""
    package, code = Path(qdqlint.__file__).parent, hashlib.sha256()
    for name in sorted(file.relative_to(package).as_posix() for file in package.rglob("*.py")):
        code.update(name.encode() + (package / name).read_bytes().replace(b"\r\n", b"\n"))
    return code.hexdigest()[:32]
