"""The distinct batches that a model was given: in memory while they are small, then on disk."""

from __future__ import annotations

import hashlib
import io
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from qdqlint.report import Location
from qdqlint.worker.capture import descriptors
from qdqlint.worker.capture.file_hooks import file_hooks_off
from qdqlint.worker.compare.nesting import PLAIN, Array
from qdqlint.worker.compare.tensors import Batch, is_dense, stored_values

_IN_MEMORY = 2 << 20
_IN_ALL = 2 << 30


def content_key(batch: Batch) -> bytes:
    """A hash of the batch's data."""
    digest = hashlib.sha1(usedforsecurity=False)
    leaves = batch.leaves
    for tensor in (part for each in leaves if isinstance(each, Tensor) for part in _dense_parts(each)):
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        dense = stored_values(tensor).cpu().contiguous()
        if data := bytearray(dense.nbytes):  # Neither torch nor torchao brings NumPy along.
            torch.frombuffer(data, dtype=torch.uint8).copy_(dense.view(-1).view(torch.uint8))
            digest.update(data)
    for leaf in leaves:
        if isinstance(leaf, Array):
            digest.update(leaf.tobytes())
    digest.update(repr([each for each in leaves if isinstance(each, PLAIN)]).encode())
    return digest.digest()


def _dense_parts(tensor: Tensor) -> Sequence[Tensor]:
    """A graph's adjacency matrix would not fit in memory as one dense tensor."""
    if tensor.is_nested:
        return tensor.unbind()
    if is_dense(tensor) or tensor.is_mkldnn:
        return [tensor.to_dense()]
    entries = tensor.to_sparse_coo().coalesce()
    return entries.indices(), entries.values()


@dataclass(frozen=True)
class _Spilled:
    """Stands in for a tensor that was written to a file."""

    file: IO[bytes]
    start: int
    size: int

    def load(self) -> Any:
        self.file.seek(self.start)
        return torch.load(io.BytesIO(self.file.read(self.size)), weights_only=True)


@dataclass(frozen=True)
class StoredBatch:
    """A batch whose tensors may lie on disk, with the hash and the size of its data."""

    batch: Batch
    key: bytes
    size: int

    @staticmethod
    def of(batch: Batch) -> StoredBatch:
        return StoredBatch(batch, content_key(batch), batch.size_in_bytes)

    def load(self) -> Batch:
        return self.batch.mapped(_Spilled.load, _Spilled)


class BatchStore:
    """Keeps each distinct batch once, and notes whether all were constant or finite."""

    def __init__(self, most_bytes: float = _IN_ALL) -> None:
        self._most_bytes = most_bytes
        self.keys: set[bytes] = set()
        self.stored: list[StoredBatch] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None
        self.count = 0
        """With those that there was no room for."""
        self.samples = 0
        self.all_constant = True
        self.all_finite = True
        self.fed_at: Location | None = None
        """For calibration, the call that gave the first batch."""

    def add(self, batch: Batch, key: bytes | None = None) -> bool:
        """Whether it is new."""
        key = key or content_key(batch)
        if key in self.keys:
            return False
        self.keys.add(key)
        self.count += 1
        self.samples += batch.samples
        values = batch.values
        self.all_constant &= bool(values)
        for tensor in values:
            if tensor.numel():
                low, high = torch.aminmax(tensor.float())
                self.all_constant &= bool(low == high) and tensor.numel() > 1
                self.all_finite &= bool(high.isfinite() and not low.isnan())  # −inf is how masks are written.
        size = batch.size_in_bytes
        self._bytes += size
        if self._bytes <= _IN_MEMORY or not self.stored:
            self.stored.append(StoredBatch(batch, key, size))
        elif self._bytes <= self._most_bytes:
            try:
                self.stored.append(StoredBatch(batch.mapped(self._spill), key, size))
            except (OSError, RuntimeError):  # A full disk truncates the store, and the report says so.
                self._most_bytes = 0
        return True

    @property
    def is_truncated(self) -> bool:
        return len(self.stored) < self.count

    def snapshot(self) -> BatchStore:
        """The batches so far, for a copy of the model or for a conversion that calibration may outlive."""
        duplicate = BatchStore()
        duplicate.__dict__.update(self.__dict__, keys=set(self.keys), stored=list(self.stored))
        return duplicate

    for_copy = snapshot

    def _spill(self, tensor: Tensor) -> Tensor | _Spilled:
        if type(tensor) is not Tensor or not is_dense(tensor):  # Not all others can be read back safely.
            return tensor
        if not self._file:
            with file_hooks_off():
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            descriptors.reserve_file(self._file)
        start = self._file.seek(0, io.SEEK_END)
        torch.save(tensor, self._file)
        return _Spilled(self._file, start, self._file.tell() - start)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, index: int) -> Batch:
        return self.stored[index].load()

    def __iter__(self) -> Iterator[Batch]:
        return map(StoredBatch.load, self.stored)
