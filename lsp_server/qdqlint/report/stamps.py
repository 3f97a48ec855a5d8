"""Cheap fingerprints of what a run depends on. The worker takes them, and the session checks them."""

from __future__ import annotations

import hashlib
import os
import stat


def file_stamp(path: str) -> str:
    """Size and mtime of a file; the names in a folder, whose own mtime moves with every `__pycache__`."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return digest("\n".join(sorted(set(os.listdir(path)) - {"__pycache__"})))
    except (OSError, ValueError):
        return "absent"
    return f"{status.st_size}:{status.st_mtime_ns}"


def digest(text: str | None) -> str:
    """Stands in for a value that may be a secret."""
    if text is None:
        return "absent"
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]
