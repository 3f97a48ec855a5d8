"""The processes below this one, on Linux. Elsewhere none are found, and process groups have to do."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Collection

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """A process that calls `setsid` or forks twice leaves its group, but not our family."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> set[int]:
    if sys.platform != "linux":
        return set()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # The usual case, which needs no look at every process of the machine.
        return set()
    return set(_by_parent()[os.getpid()])


def everyone() -> list[int]:
    by_parent = _by_parent()
    found = by_parent.pop(os.getpid(), [])
    for pid in found:
        found += by_parent.pop(pid, [])
    return found


def end_all(spared: Collection[int] = ()) -> None:
    """One generation at a time: a child's pid cannot be reused until we reap it, so no stranger is hit."""
    spared = set(spared)
    while doomed := children() - spared:
        for pid in doomed:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # It runs under sudo.
                spared.add(pid)
        for pid in doomed - spared:
            os.waitpid(pid, 0)


def _by_parent() -> dict[int, list[int]]:
    by_parent: dict[int, list[int]] = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            by_parent[int(file.read().rpartition(b")")[2].split()[1])].append(int(name))
    return by_parent
