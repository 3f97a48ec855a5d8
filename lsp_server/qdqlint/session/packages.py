"""Notices that an interpreter's packages changed, without starting it."""

from __future__ import annotations

import os
from pathlib import Path

from qdqlint.report.stamps import digest, file_stamp

_SITES = ("lib*/python3*/*-packages", "local/lib/python3*/*-packages", "Lib/site-packages")


def packages_stamp(python: str) -> str:
    """A distribution's folder has its version in its name."""
    folder = Path(python).parent
    prefixes = (folder.parent, folder, Path(os.path.expanduser("~/.local")))
    sites = sorted(site for prefix in prefixes for pattern in _SITES for site in prefix.glob(pattern))
    return digest("\n".join(file_stamp(str(path)) for path in (python, *sites)))
