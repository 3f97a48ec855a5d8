"""Stamps: short texts that change when a file does. The worker takes them, and the session checks them."""

from __future__ import annotations

import hashlib
import os
import stat
import time

_FILE, _FOLDER, _ABSENT = "a file", "a folder", "absent"
_TICK_S, _COARSE_TICK_S = 0.02, 2.0
"""How far apart two changes must be to get different times. Some file systems keep whole seconds only."""


def file_stamp(path: str) -> str:
    """The names in a folder, whose own times move with every `__pycache__`.

    A file's has its ctime, which no `cp -p`, archive or checkout can set back.
    """
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return digest("\n".join(sorted(set(os.listdir(path)) - {"__pycache__"})))
    except (OSError, ValueError):
        return _ABSENT
    return status_stamp(status)


def status_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def settled_stamp(path: str) -> str:
    """Waits until a file is old enough that its next change cannot leave the stamp as it is."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _ABSENT
    tick_s = _TICK_S if status.st_ctime_ns % 10**9 else _COARSE_TICK_S
    if stat.S_ISREG(status.st_mode) and 0 <= (age_s := time.time() - status.st_ctime) < tick_s:
        time.sleep(tick_s - age_s)
    return file_stamp(path)


def presence_stamp(path: str) -> str:
    """For a path that was only tested for."""
    return _FOLDER if os.path.isdir(path) else _FILE if os.path.exists(path) else _ABSENT


def link_stamp(path: str) -> str:
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return _ABSENT


def is_within(path: str, folder: str) -> bool:
    """A folder is within itself."""
    return os.path.join(os.path.normcase(path), "").startswith(os.path.join(os.path.normcase(folder), ""))


def has_changed(path: str, stamp: str) -> bool:
    return stamp != (presence_stamp(path) if stamp in (_FILE, _FOLDER) else file_stamp(path))


def digest(text: str | None) -> str:
    """Stands in for a value that may be a secret."""
    if text is None:
        return _ABSENT
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]
