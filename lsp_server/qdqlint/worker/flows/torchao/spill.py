"""Bytes that are kept on disk, in files without a name, which vanish with the process however it ends."""

from __future__ import annotations

import mmap
import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass

from qdqlint.report.temp_folders import is_in_memory, temp_folders
from qdqlint.worker.capture.own_access import own_access

_FILE_BYTES = 1 << 30
"""A file is only freed as a whole, so one must not serve every model of a long script."""


class NoRoomError(Exception):
    """Its message gives each folder that was tried, with the reason."""


class _File:
    def __init__(self, folder: str) -> None:
        self.stream = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.stream.close).atexit = False
        self.folder = folder
        self.size = 0

    def append(self, data: memoryview) -> Extent:
        start = self.size + -self.size % mmap.ALLOCATIONGRANULARITY
        self.stream.seek(start)
        written = 0
        try:
            while written < len(data):
                written += self.stream.write(data[written:])
        except OSError:
            self.stream.truncate(self.size)  # The script may need what room there is.
            raise
        self.size = start + written
        return Extent(self, start, written)


@dataclass(frozen=True)
class Extent:
    file: _File
    start: int
    size: int

    def mapped(self) -> mmap.mmap:
        """Its pages take memory from when they are read until it is dropped."""
        return mmap.mmap(self.file.stream.fileno(), self.size, access=mmap.ACCESS_COPY, offset=self.start)


_files: weakref.WeakSet[_File] = weakref.WeakSet()
_writing = threading.Lock()


def write(data: memoryview) -> Extent:
    reasons = []
    with _writing, own_access():
        for folder in temp_folders():
            try:
                return _file_with_room(folder, len(data)).append(data)
            except OSError as error:
                reasons.append(f"{folder}: {error.strerror or error}")
    raise NoRoomError("; ".join(reasons))


def _file_with_room(folder: str, size: int) -> _File:
    if is_in_memory(folder):
        raise OSError("it is in memory itself")
    ours = [file for file in _files if file.folder == folder]
    # The script may be about to save a model there.
    if shutil.disk_usage(folder).free < sum(file.size for file in ours) + 2 * size:
        raise OSError("they would take over half of its free space")
    file = next((file for file in ours if file.size < _FILE_BYTES), None) or _File(folder)
    _files.add(file)
    return file
