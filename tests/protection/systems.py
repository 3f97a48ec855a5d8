"""Interpreters on systems that lack Landlock, mount namespaces or both, and a record of a folder's files."""

import os
import stat
import sys

_LANDLOCK_CREATE_RULESET, _MOUNT_SETATTR = 444, 442
LACKING = {
    "landlock": [_MOUNT_SETATTR],
    "mount namespace": [_LANDLOCK_CREATE_RULESET],
    "no help": [_LANDLOCK_CREATE_RULESET, _MOUNT_SETATTR],
}
"""What the kernel offers, with the system calls that it then lacks."""

_STARTER = """#!{python}
import ctypes, errno, os, struct, sys
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
program = [(LOAD_NUMBER, 0, 0, 0)]
for number in {calls}:
    program += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | errno.ENOSYS)]
program.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def python_with(help_, folder):
    """It runs under a seccomp filter, as in a container that forbids those calls."""
    file = folder / help_.replace(" ", "-") / "python"
    if not file.exists():
        file.parent.mkdir()
        file.write_text(_STARTER.format(python=sys.executable, calls=LACKING[help_]))
        file.chmod(0o755)
    return str(file)


def files_in(folder, with_times=True):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = file.read(), with_times and status.st_mtime_ns
            else:
                content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
            found[os.path.relpath(path, folder)] = status.st_mode, content
    return found
