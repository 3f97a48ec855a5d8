"""Has Linux refuse every write outside a few folders, to this process and to all that it starts."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from qdqlint.report.stamps import is_within
from qdqlint.worker.process import host

SHARED_MEMORY = "/dev/shm"

# These system calls have the same numbers on every architecture.
_MOUNT_SETATTR, _LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 442, 444, 445, 446
_LEAST_LANDLOCK_ABI = 3
"""Earlier ones let a file be truncated."""
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_ALL_WRITES = _WRITE_FILE | _TRUNCATE | sum(1 << right for right in range(4, 14))  # Remove, make and move.
_PR_SET_NO_NEW_PRIVS = 38
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1


def can_refuse(project: str) -> bool:
    """Call it while the process has one thread."""
    return _landlock_suffices(project) or _has_mount_namespaces()


def refuse_writes(project: str, writable: Sequence[str]) -> bool:
    """Returns whether the project is now safe. Call it while the process has one thread."""
    writable = [folder for folder in (*writable, SHARED_MEMORY) if os.path.isdir(folder)]
    if not _landlock_suffices(project) and _has_mount_namespaces():
        _mount_read_only(project, writable)
        return True
    if _has_landlock():
        _restrict_with_landlock(writable)
    return _landlock_suffices(project)


def _landlock_suffices(project: str) -> bool:
    """It cannot take back, for a folder, what it has granted for one above."""
    return _has_landlock() and not is_within(project, os.path.realpath(SHARED_MEMORY))


def _has_landlock() -> bool:
    abi: int = _libc().syscall(_LANDLOCK_CREATE_RULESET, 0, 0, 1) if sys.platform == "linux" else 0
    return abi >= _LEAST_LANDLOCK_ABI


def _restrict_with_landlock(writable: Sequence[str]) -> None:
    libc = _libc()
    ruleset = _checked(libc.syscall(_LANDLOCK_CREATE_RULESET, struct.pack("Q", _ALL_WRITES), 8, 0))
    # CUDA names its threads through /proc. Shared memory is in /dev too, and has a rule of its own.
    rights = dict.fromkeys(writable, _ALL_WRITES) | dict.fromkeys(("/dev", "/proc"), _WRITE_FILE | _TRUNCATE)
    for path, allowed in rights.items():
        folder = os.open(path, os.O_PATH)
        _checked(libc.syscall(_LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, folder), 0))
        os.close(folder)
    _checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _has_mount_namespaces() -> bool:
    """Tried in a fork, since a process that fails half-way is left without its identity."""
    return sys.platform == "linux" and host.succeeds_in_a_fork(lambda: _mount_read_only("/", ()))


def _mount_read_only(project: str, writable: Sequence[str]) -> None:
    libc, user, group, cwd = _libc(), os.geteuid(), os.getegid(), os.getcwd()
    if libc.unshare(_CLONE_NEWNS):  # Only root may do that without a user namespace.
        _checked(libc.unshare(_CLONE_NEWNS | _CLONE_NEWUSER))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _checked(libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None))  # Or the machine would see it.
    # A folder comes after those above it, so the project may lie in a writable one, or hold one.
    is_writable = dict.fromkeys((*writable, "/proc"), True) | {"/": False, project: False}
    # Shared memory is files directly in its folder. A folder there is somebody's data.
    for each in Path(SHARED_MEMORY).glob("*"):
        if each.is_dir():
            is_writable.setdefault(str(each), False)
    for folder in sorted(is_writable.keys() - {"/"}):
        _checked(libc.mount(os.fsencode(folder), os.fsencode(folder), None, _MS_BIND | _MS_REC, None))
    for folder in sorted(is_writable):
        if not is_writable[folder]:
            _checked(_set_mount(folder, _AT_RECURSIVE, add=_MOUNT_ATTR_RDONLY))
        else:
            _set_mount(folder, 0, remove=_MOUNT_ATTR_RDONLY)  # It fails for a cache that was read-only.
    os.chdir(cwd)  # It still refers to the mount below.


def _set_mount(folder: str, flags: int, add: int = 0, remove: int = 0) -> int:
    attributes = struct.pack("4Q", add, remove, 0, 0)
    return int(_libc().syscall(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(folder), flags, attributes, 32))


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
