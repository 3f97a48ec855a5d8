"""The processes below this one, on Linux. Elsewhere none are found, and process groups have to do."""

from __future__ import annotations

import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Collection

from qdqlint.worker.process import host


def children() -> set[int]:
    if not host.can_follow_descendants():
        return set()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # The usual case, which needs no look at every process of the machine.
        return set()
    return set(_by_parent()[os.getpid()])


def all_below() -> list[int]:
    by_parent = _by_parent()
    found = by_parent.pop(os.getpid(), [])
    for pid in found:
        found += by_parent.pop(pid, [])
    return found


def end_all(spared: Collection[int] = ()) -> None:
    """One generation at a time: a child's pid is not reused until we reap it, so no other process is hit."""
    spared = set(spared)
    while remaining := children() - spared:
        for pid in remaining:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # It runs under sudo.
                spared.add(pid)
        for pid in remaining - spared:
            os.waitpid(pid, 0)


def _by_parent() -> dict[int, list[int]]:
    by_parent: dict[int, list[int]] = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc") if host.can_follow_descendants() else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            by_parent[int(file.read().rpartition(b")")[2].split()[1])].append(int(name))
    return by_parent
