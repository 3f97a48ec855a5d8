"""What the operating system lets a session do with its workers. Other code asks here, and not which it is."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys

_TASKKILL_S = 10.0


def can_keep_a_warm_worker() -> bool:
    """Elsewhere, libraries do not survive a fork, or there is none."""
    return sys.platform == "linux"


def worker_ends_its_descendants() -> bool:
    """When it is asked to terminate, also those that have left its group, which only it can find."""
    return sys.platform == "linux"


def has_process_groups() -> bool:
    """Without them, a process's descendants can only be found from outside, and while it lives."""
    return os.name == "posix"


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    kill_group(process.pid)
    process.kill()  # `taskkill` may have failed.


def kill_group(pid: int) -> None:
    if has_process_groups():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return
    nothing = subprocess.DEVNULL
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # Locked-down machines may forbid it.
        command = ["taskkill", "/F", "/T", "/PID", str(pid)]
        subprocess.run(
            command, stdin=nothing, stdout=nothing, stderr=nothing, timeout=_TASKKILL_S, check=False
        )
