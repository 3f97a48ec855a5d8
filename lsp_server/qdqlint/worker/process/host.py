"""What the operating system lets a worker do with processes. Other code asks here, and not which it is."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from os import _exit  # The script gets another one.
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def can_fork() -> bool:
    """At least while the process holds nothing but Python and our own code."""
    return hasattr(os, "fork")


def can_fork_with_libraries() -> bool:
    """On macOS, the system's frameworks that torch loads crash in a forked child."""
    return _is_linux()


def can_follow_descendants() -> bool:
    """Whether they can be listed and adopted, and be made to end with their parent."""
    return _is_linux()


def succeeds_in_a_fork(attempt: Callable[[], None]) -> bool:
    """Whether `attempt` neither raises nor crashes in a child, which is then thrown away."""
    if (pid := os.fork()) == 0:
        status = 1
        try:
            attempt()
            status = 0
        finally:
            _exit(status)
    return os.waitpid(pid, 0)[1] == 0


def die_with_parent() -> None:
    """The kernel's help, for a script that never lets go of the interpreter lock."""
    if _is_linux():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """A process that calls `setsid` or forks twice leaves its group, but stays our descendant."""
    if _is_linux():
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> set[int]:
    """Outside Linux neither these nor `descendants` are found, and process groups have to do."""
    if not can_follow_descendants():
        return set()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # The usual case, which needs no look at every process of the machine.
        return set()
    return set(_by_parent()[os.getpid()])


def descendants() -> list[int]:
    by_parent = _by_parent()
    found = by_parent.pop(os.getpid(), [])
    for pid in found:
        found += by_parent.pop(pid, [])
    return found


def end_descendants(spared: Collection[int] = ()) -> None:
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
    for name in filter(str.isdecimal, os.listdir("/proc") if can_follow_descendants() else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            by_parent[int(file.read().rpartition(b")")[2].split()[1])].append(int(name))
    return by_parent


def end_process_group() -> NoReturn:
    """Exits without unwinding, so that no `finally` block or exit handler of the script runs."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if os.name == "posix" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    _exit(0)


def stop_signal() -> int:
    """Makes a supervised run write down its stacks, and end. Scripts have no use for it."""
    return signal.SIGRTMAX - 1 if _is_linux() else signal.SIGVTALRM


def wait_for_input(descriptor: int, timeout_s: float | None) -> bool:
    """False if none came in time. Windows cannot wait on a pipe, so there the read itself waits."""
    return os.name != "posix" or bool(select.select([descriptor], [], [], timeout_s)[0])


def memory_bytes() -> int:
    """The machine's memory. 0 on a system that does not tell how much of it a process uses."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if _is_linux() else 0


def _is_linux() -> bool:
    return sys.platform == "linux"
