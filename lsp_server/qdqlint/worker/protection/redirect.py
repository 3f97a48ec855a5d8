"""Stand-ins for `open` and the file functions of `os`, which work on an overlay.

`pathlib`, `shutil`, `tempfile` and the rest of the standard library are built on these.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

from qdqlint.worker.capture.accesses import intent_of_flags, keep_abilities
from qdqlint.worker.capture.file_hooks import are_file_hooks_off, file_hooks_off
from qdqlint.worker.capture.native_io import Intent
from qdqlint.worker.protection.listing import Listing
from qdqlint.worker.protection.overlay import Entry, Overlay

RAISES_FOR_THE_SCRIPT = True
Real = Callable[..., Any]

_NATIVE_MODULES = ("posix", "nt", "_io")
_PATH_KEYWORDS = ("path", "file", "src", "dst")
_MODE_FLAGS = {
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "x": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
    "+": os.O_RDWR,
}
_ON_A_LINK_ITSELF = {"lstat", "readlink", "lchmod", "lchown", "lchflags"}


class _StandIn:
    """Like the built-in that it replaces, it does not bind as a method of a class that holds it."""

    def __init__(self, real: Real, redirected: Real) -> None:
        functools.update_wrapper(self, real)
        self._real, self._redirected = real, redirected

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if are_file_hooks_off():
            return self._real(*args, **kwargs)
        paths = [kwargs.pop(keyword) for keyword in _PATH_KEYWORDS if keyword in kwargs]
        return self._redirected(self._real, *args, *paths, **kwargs)

    def __reduce__(self) -> str:
        return self._real.__name__


class Redirect:
    """Sends the script's file operations to an overlay.

    Each stand-in is a method that gets the real function, and then the script's arguments.
    """

    def __init__(self, overlay: Overlay, announce: Callable[[str, Intent], None]) -> None:
        """`announce` is told of the files that are opened elsewhere than the script says."""
        self._overlay = overlay
        self._announce = announce
        self._folders: dict[int, str] = {}
        """The paths of the descriptors that later calls may be relative to."""

    def install(self) -> None:
        """Also in the modules that took a function for their own before."""
        methods: dict[str, Real] = {
            "stat lstat readlink statvfs chdir getxattr listxattr": self._inspect,
            "chmod lchmod chown lchown chflags lchflags utime truncate setxattr removexattr": self._modify,
            "mkdir mkfifo mknod": self._create,
            "remove unlink rmdir": self._remove,
            "rename replace": self._rename,
            "getcwd getcwdb": self._getcwd,
            "open": self._open_descriptor,
            "access": self._access,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "link": self._link,
            "symlink": self._symlink,
        }
        stand_ins: dict[Real, Real] = {io.open: _StandIn(io.open, self._open)}
        for names, method in methods.items():
            for real in filter(None, (getattr(os, name, None) for name in names.split())):
                stand_ins[real] = _StandIn(real, method)
                keep_abilities(real, stand_ins[real])
        for holder, name in file_functions():
            if type(value := vars(holder).get(name)) is BuiltinFunctionType and value in stand_ins:
                setattr(holder, name, stand_ins[value])

    def location(self, name: Any, intent: Intent, dir_fd: int | None = None, follow: bool = True) -> Any:
        """The name to open in place of this one."""
        if not _is_path(name):
            return name
        with file_hooks_off():
            if intent == "read" and self._overlay.is_empty:
                return name
            entry = self._find(name, dir_fd, follow)
            if intent != "read":
                if self._overlay.is_exempt(entry.path):
                    return name if entry.is_untouched else entry.path
                return _spelled_like(name, self._overlay.writable(entry, keep_content=intent != "replace"))
            return name if entry.is_untouched else _spelled_like(name, _existing(entry, name))

    def _find(self, name: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        text = os.fsdecode(name)
        if dir_fd is not None:
            text = os.path.join(self._folder_of(dir_fd), text)
        try:
            return self._overlay.find(text, follow)
        except OSError as error:
            raise _error(error.errno, name) from None

    def _folder_of(self, descriptor: int) -> str:
        with contextlib.suppress(OSError):
            return self._overlay.path_of(os.readlink(f"/proc/self/fd/{descriptor}"))
        if descriptor not in self._folders:
            raise _error(errno.EBADF, descriptor)
        return self._folders[descriptor]

    def _opened(self, name: Any, flags: int, dir_fd: int | None = None) -> Any:
        intent = intent_of_flags(flags)
        follow = not flags & (os.O_EXCL | getattr(os, "O_NOFOLLOW", 0))
        if intent != "read" and not flags & os.O_CREAT:
            self.location(name, "read", dir_fd, follow)  # Raises if the run has deleted it.
        location = self.location(name, intent, dir_fd, follow)
        if location is not name and dir_fd is None:
            self._announce(name, intent)
        return location

    def _open(self, real: Real, name: Any, /, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not _is_path(name):
            return real(name, mode, *args, **kwargs)
        flags = functools.reduce(int.__or__, (_MODE_FLAGS.get(letter, 0) for letter in mode), 0)
        if opener := kwargs.pop("opener", None):  # It decides what the name means, and calls `os.open`.
            flags = flags & ~os.O_WRONLY if flags & os.O_RDWR else flags
            location = opener(os.fspath(name), flags | getattr(os, "O_BINARY", 0))
        else:
            location = self._opened(name, flags)
        with _naming(name):
            file = real(location, mode, *args, **kwargs)
        if location is not name:
            buffer: Any = getattr(file, "buffer", file)
            getattr(buffer, "raw", buffer).name = os.fspath(name)
        return file

    def _open_descriptor(self, real: Real, name: Any, /, flags: int, *args: Any, **kwargs: Any) -> int:
        location = self._opened(name, flags, kwargs.get("dir_fd"))
        with _naming(name):
            descriptor: int = real(location, flags, *args, **kwargs)
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            with file_hooks_off():
                self._folders[descriptor] = self._find(name, kwargs.get("dir_fd")).path
        return descriptor

    def _inspect(self, real: Real, name: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        with _naming(name):
            return real(self.location(name, "read", *_resolution(real, kwargs)), *args, **kwargs)

    def _access(self, real: Real, name: Any, /, mode: int, **kwargs: Any) -> bool:
        """Whatever can be read can be written, in the overlay."""
        try:
            return bool(self._inspect(real, name, mode & ~os.W_OK, **kwargs))
        except OSError:
            return False

    def _modify(self, real: Real, name: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.location(name, "read", *_resolution(real, kwargs))  # Raises if the run has deleted it.
        with _naming(name):
            return real(self.location(name, "update", *_resolution(real, kwargs)), *args, **kwargs)

    def _create(self, real: Real, name: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _naming(name):
            return real(self._new(name, kwargs.get("dir_fd")), *args, **kwargs)

    def _new(self, name: Any, dir_fd: int | None) -> Any:
        with file_hooks_off():
            if self._find(name, dir_fd, follow=False).location:
                raise _error(errno.EEXIST, name)
        return self.location(name, "replace", dir_fd, follow=False)

    def _symlink(self, real: Real, target: Any, name: Any, /, *args: Any, **kwargs: Any) -> None:
        real(target, self._new(name, kwargs.get("dir_fd")), *args, **kwargs)

    def _link(self, real: Real, source: Any, name: Any, /, **kwargs: Any) -> None:
        """To a copy: a link to the original would be a way to write it."""
        self.location(source, "read", kwargs.get("src_dir_fd"))
        copy = self.location(source, "update", kwargs.get("src_dir_fd"))
        real(copy, self._new(name, kwargs.get("dst_dir_fd")), **kwargs)

    def _remove(self, real: Real, name: Any, /, *, dir_fd: int | None = None) -> None:
        with file_hooks_off():
            entry = self._find(name, dir_fd, follow=False)
            self._check_replaceable(entry, name, by_folder=real.__name__ == "rmdir")
            self._overlay.remove(entry)

    def _rename(self, _: Real, old: Any, new: Any, /, **kwargs: Any) -> None:
        with file_hooks_off():
            source = self._find(old, kwargs.get("src_dir_fd"), follow=False)
            target = self._find(new, kwargs.get("dst_dir_fd"), follow=False)
            is_folder = stat.S_ISDIR(os.lstat(_existing(source, old)).st_mode)
            if target.path.startswith(source.path + os.sep):
                raise _error(errno.EINVAL, old)
            if source.path != target.path:
                if target.location:
                    self._check_replaceable(target, new, by_folder=is_folder)
                self._overlay.move(source, target)

    def _check_replaceable(self, entry: Entry, name: Any, by_folder: bool) -> None:
        if stat.S_ISDIR(os.lstat(_existing(entry, name)).st_mode) != by_folder:
            raise _error(errno.ENOTDIR if by_folder else errno.EISDIR, name)
        if by_folder and self._overlay.names_in(entry.path):
            raise _error(errno.ENOTEMPTY, name)

    def _getcwd(self, real: Real) -> Any:
        cwd = real()
        return _spelled_like(cwd, self._overlay.path_of(os.fsdecode(cwd)))

    def _listdir(self, real: Real, name: Any = None) -> Any:
        listing = self._listing(name)
        return real(name) if listing is None else [entry.name for entry in listing]

    def _scandir(self, real: Real, name: Any = None) -> Any:
        return self._listing(name) or real(name)

    def _listing(self, name: Any) -> Listing | None:
        """None for a folder that the run has not changed."""
        is_descriptor = isinstance(name, int)
        name = os.curdir if name is None else name
        with file_hooks_off():
            if self._overlay.is_empty or not (is_descriptor or _is_path(name)):
                return None
            entry = self._find(os.curdir, name) if is_descriptor else self._find(name)
            if entry.is_untouched and not self._overlay.has_changes_in(entry.path):
                return None
            if not os.path.isdir(_existing(entry, name)):
                raise _error(errno.ENOTDIR, name)
            names = self._overlay.names_in(entry.path)
        if not is_descriptor:
            self._announce(name, "read")
        prefix = "" if is_descriptor else os.fspath(name)
        return Listing(entry.path, prefix, [_spelled_like(prefix, each) for each in names])


def file_functions() -> list[tuple[Any, str]]:
    """Where a native function of `os` or `io` is held. A warm worker looks once, for all its runs."""
    return _file_functions(len(sys.modules))


@functools.lru_cache(1)
def _file_functions(module_count: int) -> list[tuple[Any, str]]:
    natives = [module for name in _NATIVE_MODULES if (module := sys.modules.get(name))]
    return [
        (holder, name)
        for holder in _holders()
        for name, value in list(vars(holder).items())
        if type(value) is BuiltinFunctionType and any(value.__self__ is each for each in natives)
    ]


def _holders() -> Iterator[Any]:
    """The import system takes its functions from the native modules, so those keep theirs."""
    for name, module in list(sys.modules.items()):
        if name not in _NATIVE_MODULES and isinstance(module, type(sys)):
            yield module
    yield sys.modules["tempfile"]._TemporaryFileCloser
    if accessor := getattr(sys.modules["pathlib"], "_NormalAccessor", None):  # Python 3.10
        yield accessor


def _is_path(name: Any) -> bool:
    """Anything else, such as a descriptor or an empty name, is the real function's to accept or reject."""
    text = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
    return text != "" and "\0" not in text


def _resolution(real: Real, kwargs: dict[str, Any]) -> tuple[int | None, bool]:
    return kwargs.get("dir_fd"), kwargs.get("follow_symlinks", real.__name__ not in _ON_A_LINK_ITSELF)


def _spelled_like(name: Any, path: str) -> Any:
    return os.fsencode(path) if isinstance(os.fspath(name), bytes) else path


def _existing(entry: Entry, name: Any) -> str:
    if entry.location is None:
        raise _error(errno.ENOENT, name)
    return entry.location


def _error(number: int | None, name: Any) -> OSError:
    return OSError(number, os.strerror(number or 0), os.fspath(name) if _is_path(name) else name)


@contextlib.contextmanager
def _naming(name: Any) -> Iterator[None]:
    """An error names the script's path, not the overlay's."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and _is_path(name):
            error.filename = os.fspath(name)
        raise
