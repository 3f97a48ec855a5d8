"""Bytes that are kept on disk, in files without a name, which vanish with the process however it ends."""

from __future__ import annotations

import mmap
import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass

from qdqlint.report.temp_folders import is_in_memory, temp_folders
from qdqlint.worker import capture
from qdqlint.worker.capture.file_hooks import file_hooks_off

_FILE_BYTES = 1 << 30
"""A file is only freed as a whole, so one must not serve every model of a long script."""


class NoRoomError(Exception):
    """No temporary folder takes the bytes. The message names each, with the reason."""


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
    """Where some bytes lie on disk. It keeps their file open."""

    file: _File
    start: int
    size: int

    def mapped(self) -> mmap.mmap:
        """Its pages take memory from when they are read until it is dropped."""
        return mmap.mmap(self.file.stream.fileno(), self.size, access=mmap.ACCESS_COPY, offset=self.start)


class _OpenFiles(weakref.WeakSet[_File]):
    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()


def write(data: memoryview) -> Extent:
    reasons, files = [], capture.state().part(_OpenFiles)
    with files.lock, file_hooks_off():
        for folder in temp_folders():
            try:
                return _file_with_room(files, folder, len(data)).append(data)
            except OSError as error:
                reasons.append(f"{folder}: {error.strerror or error}")
    raise NoRoomError("; ".join(reasons))


def _file_with_room(files: _OpenFiles, folder: str, size: int) -> _File:
    if is_in_memory(folder):
        raise OSError("it is in memory itself")
    ours = [file for file in files if file.folder == folder]
    # The script may be about to save a model there.
    if shutil.disk_usage(folder).free < sum(file.size for file in ours) + 2 * size:
        raise OSError("they would take over half of its free space")
    file = next((file for file in ours if file.size < _FILE_BYTES), None) or _File(folder)
    files.add(file)
    return file
