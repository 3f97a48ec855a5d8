"""Sees the process read, test for and write files, start programs, and read environment variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Protocol

from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.usercode import is_user_file, stack

_READS = {"os.listdir", "os.scandir", "sqlite3.connect"}
_WRITES = {
    "os.link": (1,),
    "os.remove": (0,),
    "os.rename": (0, 1),
    "os.rmdir": (0,),
    "os.symlink": (1,),
    "os.truncate": (0,),
    "shutil.rmtree": (0,),
}
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2}
"""With the position of the command."""
_EVENTS = frozenset({"open", "import", "os.mkdir", *_READS, *_WRITES, *_STARTS})
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_TRUNC
_STARTERS = {"subprocess", "os", "asyncio", "concurrent", "pty"}
_MEASURERS = {"stat", "getsize", "getmtime", "getctime"}

# Native code opens files without an audit event: module, function, position of the path, whether it writes.
_NATIVE_IO = (
    ("safetensors", "safe_open", 0, False),
    ("safetensors.torch", "save_file", 1, True),
    ("torch", "save", 1, True),
    ("torch", "export.save", 1, True),
    ("torch", "export.load", 0, False),
    ("torch", "jit.save", 1, True),
    ("torch", "jit.load", 0, False),
    ("torch", "jit.RecursiveScriptModule.save", 1, True),
    ("torchvision.io.image", "read_file", 0, False),
    ("cv2", "imread", 0, False),
    ("cv2", "imwrite", 0, True),
    ("h5py", "File.__init__", 1, False),
    ("pyarrow", "memory_map", 0, False),
    ("pyarrow.parquet", "read_table", 0, False),
    ("soundfile", "SoundFile.__init__", 1, False),
)
_watcher: Watcher | None = None


class Watcher(Protocol):
    def read(self, name: Any) -> None: ...

    def measured(self, name: Any) -> None:
        """The script asked for the size or the times."""

    def tested(self, name: Any, by_user: bool) -> None: ...

    def wrote(self, name: Any, replaces: bool = True) -> None: ...

    def made_folder(self, name: Any) -> None: ...

    def started(self, words: list[str]) -> None: ...

    def read_variable(self, name: str) -> None: ...


def watch_native_io() -> None:
    def opening(position: int, writes: bool, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _watcher:
            named = (
                kwargs[key] for key in ("f", "filename", "path", "name", "file", "source") if key in kwargs
            )
            name = args[position] if position < len(args) else next(named, None)
            _watcher.wrote(name) if writes else _watcher.read(name)
        return real(*args, **kwargs)

    def install(function: str, position: int, writes: bool, module: ModuleType) -> None:
        wrap_if_present(module, function, partial(opening, position, writes))
        if function == "save":  # Pickle finds a function by its home module.
            module.serialization.save = module.save

    for module, *entry in _NATIVE_IO:
        when_imported(module, partial(install, *entry))  # type: ignore[arg-type]


def watch(watcher: Watcher) -> None:
    global _watcher
    _watcher = watcher
    sys.addaudithook(lambda event, arguments: _audit(watcher, event, arguments) if event in _EVENTS else None)
    wrap(type(os.environ), "__getitem__", partial(_read_variable, watcher))
    # These raise no audit event. `Path.stat` holds an `os.stat` of its own in Python 3.10.
    for owner, name in ((os, "stat"), (os, "access"), (os.path, "lexists"), (Path, "stat")):
        real = getattr(owner, name)
        wrap(owner, name, partial(_test, watcher))
        for able in (
            os.supports_fd,
            os.supports_dir_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if real in able:
                able.add(getattr(owner, name))


def _audit(watcher: Watcher, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        name, _, flags = arguments
        if flags & _WRITING:
            watcher.wrote(name, replaces=not flags & os.O_APPEND)
        elif not (str(name).endswith(".py") and _is_read_as_code(str(name))):
            watcher.read(name)
    elif event == "import":
        # A module that is missing today, or a library's, may be found beside the script tomorrow.
        if "." not in arguments[0] and is_user_file(_caller().f_code.co_filename):
            watcher.tested(os.path.join(sys.path[0], f"{arguments[0]}.py"), by_user=True)
    elif event == "os.mkdir":
        watcher.made_folder(arguments[0])
    elif event in _WRITES:
        # A name relative to a folder's descriptor belongs to a tree that was announced as a whole.
        if event not in ("os.remove", "os.rmdir") or arguments[1] in (None, -1):
            for position in _WRITES[event]:
                watcher.wrote(arguments[position])
    elif event in _STARTS:
        _start(watcher, event, arguments[_STARTS[event]])
    elif not _is_import_machinery(_caller().f_code.co_filename):
        watcher.read(arguments[0] or ".")


def _start(watcher: Watcher, event: str, command: Any) -> None:
    """The compilers and probes that libraries start are left out."""
    if event != "subprocess.Popen" and _package_of(_caller()) == "subprocess":
        return
    starter = next((frame for frame in _callers() if _package_of(frame) not in _STARTERS), None)
    if starter is None or _package_of(starter) == "threading" or is_user_file(starter.f_code.co_filename):
        parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
        words = [os.fsdecode(part) for part in parts]
        if event == "os.system" or words[:2] == ["/bin/sh", "-c"]:
            words = words[-1].split()
        watcher.started(words or ["sh"])


def _test(watcher: Watcher, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and kwargs.get("dir_fd") is None:
        called, frame = real.__name__, _caller()
        for frame in _callers():
            if _package_of(frame) not in sys.stdlib_module_names:
                break
            called = frame.f_code.co_name
        by_user = is_user_file(frame.f_code.co_filename)
        if by_user and called in _MEASURERS:
            watcher.measured(args[0])
        else:
            watcher.tested(args[0], by_user)
    return real(*args, **kwargs)


def _read_variable(watcher: Watcher, real: Callable[..., Any], environ: Any, name: Any) -> Any:
    if environ is os.environ and isinstance(name, str):
        readers = (frame for frame in _callers() if _package_of(frame) not in ("os", "collections"))
        if (reader := next(readers, None)) and is_user_file(reader.f_code.co_filename):
            watcher.read_variable(name)
    return real(environ, name)


def _is_import_machinery(filename: str) -> bool:
    """Imports list every folder on the path, but depend only on the modules that they find."""
    return "importlib" in filename or "pkgutil" in filename or "pkg_resources" in filename


def _is_read_as_code(path: str) -> bool:
    """A module is held against its text. A file that is given to `exec`, or parsed, is data."""
    reader = _package_of(_caller())
    return reader in ("qdqlint", "tokenize", "importlib") or not is_user_file(os.path.abspath(path))


def _callers() -> Iterator[FrameType]:
    """Innermost first, without our wrappers."""
    return (frame for frame in stack(sys._getframe(1)) if frame.f_code.co_filename not in _WRAPPERS)


def _caller() -> FrameType:
    """Native code may have none."""
    return next(_callers(), None) or sys._getframe()


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


_WRAPPERS = (_callers.__code__.co_filename, wrap.__code__.co_filename)
