"""A file in which a warm worker's runs leave data for the later ones.

The worker opens it before it forks. It has no name, so it vanishes with the worker however that ends.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from qdqlint.report.temp_folders import is_in_memory, temp_folders
from qdqlint.worker.capture import descriptors

_MOST_BYTES = 1 << 30
_OF_FREE_SPACE = 0.1
_PREFIX = struct.Struct("<?QQ")
"""Whether an entry is approved, and the sizes of its label and its data."""


@dataclass(frozen=True)
class Entry:
    """Some data in the file, with a `label` that is plain JSON."""

    label: Any
    start: int
    data_start: int


class KeptFile:
    """Keeping only saves time, so where there is no room or no file, nothing is kept."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._most_bytes = 0

    def start_anew(self) -> None:
        """Only between runs."""
        if self._file:
            self._file.truncate(0)
            return
        for folder in (each for each in temp_folders() if not is_in_memory(each)):
            with contextlib.suppress(OSError):
                self._most_bytes = min(_MOST_BYTES, int(_OF_FREE_SPACE * shutil.disk_usage(folder).free))
                self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
                descriptors.reserve_file(self._file)
                return

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def append(self, label: Any, data: Sequence[memoryview]) -> Entry | None:
        """Others see the entry only once it is approved, so a run that is killed leaves no half of one."""
        text, size = json.dumps(label).encode(), sum(map(len, data))
        start = max((end for *_, end in self._scan()), default=0)
        parts = [memoryview(_PREFIX.pack(False, len(text), size) + text), *data]
        if not self._file or start + sum(map(len, parts)) > self._most_bytes:
            return None
        with contextlib.suppress(OSError):
            if os.pwritev(self._file.fileno(), parts, start) == sum(map(len, parts)):
                return Entry(label, start, start + _PREFIX.size + len(text))
        return None

    def approve(self, entry: Entry) -> None:
        assert self._file
        with contextlib.suppress(OSError):
            os.pwrite(self._file.fileno(), b"\1", entry.start)

    def approved(self) -> Iterator[Entry]:
        """The oldest first."""
        for start, data_start, is_approved, _ in self._scan():
            if is_approved:
                label = self._read(start + _PREFIX.size, data_start - start - _PREFIX.size)
                yield Entry(json.loads(label), start, data_start)

    def read_into(self, entry: Entry, buffers: Sequence[memoryview]) -> None:
        assert self._file
        if os.preadv(self._file.fileno(), buffers, entry.data_start) != sum(map(len, buffers)):
            raise OSError("a temporary file of qdqlint's is shorter than what was written to it")

    def _scan(self) -> Iterator[tuple[int, int, bool, int]]:
        """Where each entry and its data start, whether it is approved, and where it ends."""
        start = 0
        while len(prefix := self._read(start, _PREFIX.size)) == _PREFIX.size:
            is_approved, label_size, size = _PREFIX.unpack(prefix)
            data_start = start + _PREFIX.size + label_size
            yield start, data_start, is_approved, data_start + size
            start = data_start + size

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start) if self._file else b""
