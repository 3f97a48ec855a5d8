"""Figures from the files of the Linux kernel."""

from __future__ import annotations

import re


def number_in(path: str, pattern: bytes) -> int | None:
    try:
        with open(path, "rb") as file:
            found = re.search(pattern, file.read())
    except OSError:  # The process is gone, or the system has no such file.
        return None
    return int(found[1]) if found else None


def anonymous_bytes(pid: int | None = None) -> int:
    """Resident memory without mapped files, by default of this process. 0 where the system does not tell."""
    return (number_in(f"/proc/{pid or 'self'}/status", rb"RssAnon:\s*(\d+)") or 0) << 10
