"""Where large temporary files may go."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from functools import cache


def temp_folders() -> list[str]:
    """The usual one first."""
    usual = [tempfile.gettempdir()]
    if os.name == "posix" and ("TMPDIR" not in os.environ or is_in_memory(usual[0])):
        usual.append("/var/tmp")
    return list(dict.fromkeys(usual))


@cache
def is_in_memory(folder: str) -> bool:
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        device = os.stat(folder).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        kinds = (line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == number)
        return next(kinds, None) in ("tmpfs", "ramfs")
    return False
