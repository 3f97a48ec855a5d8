"""What `os.scandir` returns for a folder that has changes in the overlay."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

RAISES_FOR_THE_SCRIPT = True


class FolderEntry:
    """Like `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, folder: str, prefix: Any, name: Any) -> None:
        self.name = name
        self.path = os.path.join(prefix, name)
        self._absolute = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self.is_symlink()) and os.path.isdir(self._absolute)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self.is_symlink()) and os.path.isfile(self._absolute)

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False


class Listing(Iterator[FolderEntry], contextlib.AbstractContextManager["Listing"]):
    """An iterator over a folder's entries, whose paths start with `prefix`."""

    def __init__(self, folder: str, prefix: Any, names: list[Any]) -> None:
        self._entries = (FolderEntry(folder, prefix, name) for name in names)

    def __next__(self) -> FolderEntry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()
