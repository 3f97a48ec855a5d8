"""Sees the process read, test for and write files, start programs, and read environment variables."""

from __future__ import annotations

import genericpath
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, FrameType
from typing import Any

from qdqlint.worker.capture.dependencies import Dependencies
from qdqlint.worker.capture.file_hooks import are_file_hooks_off
from qdqlint.worker.capture.native_io import Intent
from qdqlint.worker.capture.patching import when_imported, wrap
from qdqlint.worker.capture.usercode import is_user_file, stack

_LISTINGS = {"os.listdir", "os.scandir"}
_CREATIONS = {"os.link": 1, "os.symlink": 1, "os.truncate": 0}
"""With the position of the file that is written."""
_REMOVALS = {"os.remove", "os.rmdir", "shutil.rmtree"}
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2}
"""With the position of the command."""
_EVENTS = frozenset(
    {"open", "import", "os.mkdir", "os.rename", *_LISTINGS, *_CREATIONS, *_REMOVALS, *_STARTS}
)
_STARTERS = {"subprocess", "os", "asyncio", "concurrent", "pty"}
_STATUS_FUNCTIONS = {"stat", "getsize", "getmtime", "getctime"}
_WRAPPERS = (
    "qdqlint.worker.capture.accesses",
    "qdqlint.worker.capture.handover",
    "qdqlint.worker.capture.patching",
    "qdqlint.worker.protection.",
)


def intent_of_flags(flags: int) -> Intent:
    if not flags & (os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_TRUNC | os.O_CREAT):
        return "read"
    if flags & os.O_TRUNC:
        return "replace"
    return "append" if flags & (os.O_WRONLY | os.O_EXCL) else "update"


def watch(dependencies: Dependencies) -> None:
    """Tells `dependencies` of each access from here on, before it happens."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and not are_file_hooks_off():
            _audit(dependencies, event, arguments)

    sys.addaudithook(audit)
    wrap(type(os.environ), "__getitem__", partial(_read_variable, dependencies))
    spawning = partial(_spawn, dependencies)
    when_imported("multiprocessing.spawn", lambda module: wrap(module, "get_preparation_data", spawning))
    _test_through_stat()
    # These raise no audit event. `Path.stat` holds an `os.stat` of its own in Python 3.10.
    tests = ((os, "stat"), (os, "access"), (os.path, "lexists"), (Path, "stat"))
    for owner, name in (*tests, (os, "readlink")):
        real = getattr(owner, name)
        wrap(owner, name, partial(_readlink if name == "readlink" else _test, dependencies))
        keep_abilities(real, getattr(owner, name))


def keep_abilities(real: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """`shutil` looks a function up in these sets before it passes a descriptor."""
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if real in able:
            able.add(replacement)


def _test_through_stat() -> None:
    """On Windows, `os.path.exists` and its kin are native."""
    for name in ("exists", "lexists", "isfile", "isdir", "islink"):
        if isinstance(getattr(os.path, name), BuiltinFunctionType):
            setattr(os.path, name, getattr(genericpath, name, _lexists))


def _lexists(path: Any) -> bool:
    return os.path.islink(path) or os.path.exists(path)


def _audit(dependencies: Dependencies, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        name, intent = arguments[0], intent_of_flags(arguments[2])
        if not (intent == "read" and str(name).endswith(".py") and _is_read_as_code(str(name))):
            dependencies.opened(name, intent)
    elif event == "import":
        # A module that is missing today, or a library's, may be found beside the script tomorrow.
        if "." not in arguments[0] and is_user_file(_caller().f_code.co_filename):
            dependencies.tested(os.path.join(sys.path[0], f"{arguments[0]}.py"), by_user=True)
    elif event == "os.mkdir":
        dependencies.made_folder(arguments[0])
    elif event == "os.rename":
        dependencies.replaced_tree(arguments[0], is_removed=True)
        dependencies.replaced_tree(arguments[1], is_removed=False)
    elif event in _REMOVALS:
        # A name relative to a folder's descriptor belongs to a tree that was announced as a whole.
        if event == "shutil.rmtree" or arguments[1] in (None, -1):
            dependencies.replaced_tree(arguments[0], is_removed=True)
    elif event in _CREATIONS:
        dependencies.opened(arguments[_CREATIONS[event]], "replace")
    elif event in _STARTS:
        _start(dependencies, event, arguments[_STARTS[event]])
    elif not _is_import_machinery(_caller().f_code.co_filename):
        dependencies.opened(arguments[0] or ".", "read")


def _start(dependencies: Dependencies, event: str, command: Any) -> None:
    """The compilers and probes that libraries start are left out."""
    if event != "subprocess.Popen" and _package_of(_caller()) == "subprocess":
        return
    starter = next((frame for frame in _callers() if _package_of(frame) not in _STARTERS), None)
    if starter is None or _package_of(starter) == "threading" or is_user_file(starter.f_code.co_filename):
        is_one_line = isinstance(command, str | bytes | os.PathLike)
        words = [os.fsdecode(part) for part in ([command] if is_one_line else command)]
        if is_one_line or words[:2] == ["/bin/sh", "-c"]:
            words = words[-1].split()
        dependencies.started(words or ["sh"])


def _spawn(dependencies: Dependencies, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A process that is not forked runs the user's code out of our sight, like any other program."""
    dependencies.started(["multiprocessing"])
    return real(*args, **kwargs)


def _test(dependencies: Dependencies, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and kwargs.get("dir_fd") is None and not are_file_hooks_off():
        called, frame = real.__name__, _caller()
        for frame in _callers():
            if _package_of(frame) not in sys.stdlib_module_names:
                break
            called = frame.f_code.co_name
        by_user = is_user_file(frame.f_code.co_filename)
        if by_user and called in _STATUS_FUNCTIONS:
            dependencies.asked_for_status(args[0])
        else:
            dependencies.tested(args[0], by_user)
    return real(*args, **kwargs)


def _readlink(dependencies: Dependencies, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and kwargs.get("dir_fd") is None and not are_file_hooks_off():
        dependencies.followed_link(args[0])
    return real(*args, **kwargs)


def _read_variable(dependencies: Dependencies, real: Callable[..., Any], environ: Any, name: Any) -> Any:
    if environ is os.environ and isinstance(name, str):
        readers = (frame for frame in _callers() if _package_of(frame) not in ("os", "collections"))
        if (reader := next(readers, None)) and is_user_file(reader.f_code.co_filename):
            dependencies.read_variable(name)
    return real(environ, name)


def _is_import_machinery(filename: str) -> bool:
    """Imports list every folder on the path, but depend only on the modules that they find."""
    return "importlib" in filename or "pkgutil" in filename or "pkg_resources" in filename


def _is_read_as_code(path: str) -> bool:
    """A module's text is recorded with the report. A file that is given to `exec`, or parsed, is data."""
    reader = _package_of(_caller())
    return reader in ("qdqlint", "tokenize", "importlib") or not is_user_file(os.path.abspath(path))


def _callers() -> Iterator[FrameType]:
    """Innermost first, without our wrappers."""
    return (frame for frame in stack(sys._getframe(1)) if not _module_of(frame).startswith(_WRAPPERS))


def _caller() -> FrameType:
    """Native code may have none."""
    return next(_callers(), None) or sys._getframe()


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package_of(frame: FrameType) -> str:
    return _module_of(frame).partition(".")[0]
