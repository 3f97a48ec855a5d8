"""A copy-on-write view of the whole file system. It is kept on disk, so forks and ranks share it."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from qdqlint.report.stamps import digest, is_within

RAISES_FOR_THE_SCRIPT = True
_MOST_LINKS = 40


@dataclass(frozen=True)
class Entry:
    """What the script finds at a path."""

    path: str
    """Absolute and without links, as the script would name it."""
    location: str | None
    """Where it really is. None if there is nothing."""
    is_untouched: bool
    """Whether the system finds the same by the name that the script gave."""


class Overlay:
    """Holds a protected run's changes to files, and shows them on top of the originals.

    Changed files lie under `changed/` by their absolute paths, and a mark in `deleted/` hides an original.
    Its own calls of `os` and `shutil` must not be redirected: call it under `file_hooks_off`.
    """

    def __init__(self, folder: str, exempt: Sequence[str] | None) -> None:
        """What lies in the `exempt` folders is written where it is. With None, everything is."""
        self.folder = folder
        self._changed = os.path.join(folder, "changed")
        self._deleted = os.path.join(folder, "deleted")
        self._exempt = exempt
        os.makedirs(self._deleted, exist_ok=True)

    @property
    def is_empty(self) -> bool:
        return not os.path.lexists(self._changed)

    def is_exempt(self, path: str) -> bool:
        if self._exempt is None:
            return True
        if path.startswith("\\\\.\\") or any(is_within(path, folder) for folder in self._exempt):
            return True
        try:
            kind = stat.S_IFMT(os.lstat(path).st_mode)
        except OSError:
            return False
        return kind in (stat.S_IFCHR, stat.S_IFBLK)

    def path_of(self, location: str) -> str:
        """The name that the script knows a location by."""
        if not location.startswith(self._changed + os.sep):
            return location
        root, _, rest = location[len(self._changed) + 1 :].partition(os.sep)
        return os.path.join(bytes.fromhex(root).decode(), rest).rstrip(os.sep) or os.sep

    def find(self, name: str, follow: bool = True) -> Entry:
        """`follow` says what to do with a link at the end of the name."""
        cwd = "" if os.path.isabs(name) else os.getcwd()
        absolute = os.path.abspath(name) if os.name == "nt" else os.path.join(cwd, name)
        path, *parts = PurePath(self.path_of(absolute)).parts
        is_untouched = not cwd.startswith(self._changed)
        location: str | None = path
        links = 0
        while parts and not path.startswith("\\\\.\\"):
            if not (location and os.path.isdir(location)):
                raise _error(errno.ENOTDIR if location else errno.ENOENT, name)
            part = parts.pop(0)
            if part == os.pardir:
                path = os.path.dirname(path)
                location = self._locate(path, in_original=not self._is_deleted(path))
            else:
                in_original, path = location == path, os.path.join(path, part)
                location = self._locate(path, in_original)
            is_untouched &= location == path or not (location or os.path.lexists(path))
            if location and (parts or follow) and os.path.islink(location):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, name)
                target = os.path.join(os.path.dirname(path), os.readlink(location))
                path, *parts = *PurePath(self.path_of(target)).parts, *parts
                location = path
        return Entry(path, location, is_untouched)

    def names_in(self, folder: str) -> list[str]:
        is_original = not self._is_deleted(folder)
        places = [self._copy_of(folder), *[folder] * is_original]
        names = dict.fromkeys(name for place in places if os.path.isdir(place) for name in os.listdir(place))
        return [name for name in names if self._locate(os.path.join(folder, name), is_original)]

    def has_changes_in(self, folder: str) -> bool:
        return os.path.lexists(self._copy_of(folder))

    def writable(self, entry: Entry, keep_content: bool = True) -> str:
        """Where to write for an entry. If it does not exist yet, only its folder is made."""
        if self.is_exempt(entry.path):
            return entry.path
        copy = self._copy_of(entry.path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if entry.location == entry.path and not os.path.lexists(copy):
            mode = os.lstat(entry.path).st_mode
            if stat.S_ISDIR(mode):
                os.mkdir(copy)
            elif stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and keep_content):
                shutil.copyfile(entry.path, copy, follow_symlinks=False)  # Wine lacks what `copy2` calls.
                shutil.copystat(entry.path, copy, follow_symlinks=False)
            else:
                os.close(os.open(copy, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode)))
        return copy

    def lay_over(self, path: str, data: bytes) -> None:
        """The run reads this in place of the file, even in an exempt folder."""
        copy = self._copy_of(path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        with open(own := f"{copy}.{os.getpid()}", "wb") as file:  # Another rank may be reading it.
            file.write(data)
        os.replace(own, copy)

    def remove(self, entry: Entry) -> None:
        """A file, or a folder with all that it holds."""
        is_exempt = self.is_exempt(entry.path)
        place = entry.path if is_exempt else self._copy_of(entry.path)
        if _is_folder(place):
            shutil.rmtree(place)
        elif os.path.lexists(place):
            os.remove(place)
        if not is_exempt:
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.close(os.open(self._mark_of(entry.path), os.O_WRONLY | os.O_CREAT))

    def move(self, source: Entry, target: Entry) -> None:
        moved = self._writable_tree(source)
        if _is_folder(moved):
            self.remove(target)  # Or its original's content would show through.
        place = self.writable(Entry(target.path, None, is_untouched=False))
        try:
            os.replace(moved, place)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(moved, place)
        self.remove(source)

    def _writable_tree(self, entry: Entry) -> str:
        if entry.location and _is_folder(entry.location) and not self.is_exempt(entry.path):
            for name in self.names_in(entry.path):
                self._writable_tree(self.find(os.path.join(entry.path, name), follow=False))
        return self.writable(entry)

    def _locate(self, path: str, in_original: bool) -> str | None:
        """`in_original` is false below a folder that the run has deleted or made.

        A folder that still has its original is found there, so that native code sees what it holds.
        """
        copy = self._copy_of(path)
        has_copy = os.path.lexists(copy)
        if has_copy and not _is_folder(copy):
            return copy
        if in_original and os.path.lexists(path) and not os.path.lexists(self._mark_of(path)):
            return path
        return copy if has_copy else None

    def _is_deleted(self, path: str) -> bool:
        folder = os.path.dirname(path)
        return os.path.lexists(self._mark_of(path)) or (folder != path and self._is_deleted(folder))

    def _copy_of(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        root = (os.path.normcase(drive) + os.sep).encode().hex()
        return os.path.join(self._changed, root, rest.lstrip(os.sep)).rstrip(os.sep)

    def _mark_of(self, path: str) -> str:
        return os.path.join(self._deleted, digest(os.path.normcase(path)))


def _is_folder(location: str) -> bool:
    return os.path.isdir(location) and not os.path.islink(location)


def _error(number: int, name: str) -> OSError:
    return OSError(number, os.strerror(number), name)
