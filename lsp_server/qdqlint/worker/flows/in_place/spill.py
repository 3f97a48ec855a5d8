"""Float weights that lie on disk, and take memory only while an operator reads them.

Their views stay on disk too. They are what autograd saves, so a backward pass also holds one weight at a
time. The files have no name, so they vanish with the process however it ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from qdqlint.report.temp_folders import is_in_memory, temp_folders
from qdqlint.worker import capture
from qdqlint.worker.capture.file_hooks import file_hooks_off
from qdqlint.worker.compare.nesting import map_tensors
from qdqlint.worker.compare.tensors import address_of, memory_of
from qdqlint.worker.flows.in_place.heap import return_freed_memory

_FILE_BYTES = 1 << 30
"""A file is only freed as a whole, so one must not serve every model of a long script."""
_LEAST_BYTES = 128 << 10
"""Mapping a smaller weight would take longer than computing with it."""
_VIEWS = {
    f"aten::{name}"
    for name in (
        *("detach", "alias", "t", "transpose.int", "permute", "expand", "unsqueeze"),
        *("view", "_unsafe_view", "_reshape_alias", "slice.Tensor", "select.int"),
    )
}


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


@dataclass(eq=False)
class _Values:
    """What a weight shares with its views."""

    extent: Extent
    dtype: torch.dtype
    source: StorageWeakRef
    source_address: int
    changed: Tensor | None = None
    """All of them, in memory, once an operator has written to them."""

    def flat(self) -> Tensor:
        if self.changed is not None:
            return self.changed
        return_freed_memory()
        return torch.frombuffer(self.extent.mapped(), dtype=self.dtype)


class SpilledTensor(Tensor):
    """Stands in for a plain tensor, and maps its values from disk for each operator."""

    _spilled: _Values

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, values: _Values, like: Tensor, dtype: torch.dtype, device: Any) -> SpilledTensor:
        with torch.inference_mode(False):  # A view shares its base's version, which such a tensor lacks.
            tensor: SpilledTensor = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
            )
        tensor._spilled = values
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator.name()
        if name in _VIEWS:
            base = args[0]
            room = torch.empty(base._spilled.extent.size, dtype=base.dtype, device="meta")
            layout = room.as_strided(base.shape, base.stride(), base.storage_offset())
            return cls(base._spilled, operator(layout, *args[1:], **kwargs), base.dtype, base.device)
        if name == "aten::_to_copy" and (moved := args[0]._moved(**kwargs)) is not None:
            return moved
        schema = operator._schema
        for position, argument in enumerate(schema.arguments if schema.is_mutable else ()):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[position] if position < len(args) else kwargs.get(argument.name)
                map_tensors(cls._keep_in_memory, written, cls)
        args, kwargs = map_tensors(loaded, (args, kwargs), cls)
        return operator(*args, **kwargs)

    def _moved(self, dtype: Any = None, device: Any = None, **others: Any) -> SpilledTensor | None:
        """Follows a script that moves or casts its model, or runs under autocast, as it is loaded."""
        values, dtype = self._spilled, dtype or self.dtype
        rounds_twice = self.dtype not in (values.dtype, dtype)
        is_alike = self.is_contiguous() and others.get("memory_format") in (None, torch.preserve_format)
        if values.changed is not None or rounds_twice or not is_alike:
            return None
        where = self.device if device is None else torch.empty(0, device=device).device
        return SpilledTensor(dataclasses.replace(values), self, dtype, where)

    def _keep_in_memory(self) -> None:
        if self._spilled.changed is None:
            self._spilled.changed = self._spilled.flat().to(self.device, self.dtype, copy=True)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """A fake-quantized layer may give its weight other values of that shape, for the time of a call."""
        if isinstance(value, SpilledTensor):
            self._spilled = value._spilled
        else:
            self._spilled = dataclasses.replace(self._spilled, changed=value.detach().reshape(-1))

    # A user's metric gets the float model, and these reach for memory without an operator.

    def __deepcopy__(self, memo: Any) -> Any:
        return self._plain().__deepcopy__({})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        return loaded(self).numpy(force=force)

    def tolist(self) -> Any:
        return loaded(self).tolist()

    def _plain(self) -> Any:
        return nn.Parameter(loaded(self), False) if isinstance(self, nn.Parameter) else loaded(self)


def is_worth_spilling(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and tensor.nbytes >= _LEAST_BYTES


def spilled(tensor: Tensor) -> Tensor:
    """Writes a plain tensor to disk, and returns its stand-in. Raises `NoRoomError`."""
    return_freed_memory()
    dense = tensor.detach().cpu().contiguous()
    extent = write(memory_of(dense))
    source = StorageWeakRef(tensor.untyped_storage())
    values = _Values(extent, tensor.dtype, source, tensor.data_ptr())
    return SpilledTensor(values, torch.empty(tensor.shape, device="meta"), tensor.dtype, tensor.device)


def set_aside(tensor: Tensor) -> Tensor:
    """A copy of a plain tensor: on disk if it is large and there is room, and else in memory."""
    with contextlib.suppress(NoRoomError):
        if is_worth_spilling(tensor):
            return spilled(tensor)
    return tensor.detach().clone()


def loaded(tensor: Tensor) -> Tensor:
    """A plain tensor, whose memory is given back when it is dropped."""
    if not isinstance(tensor, SpilledTensor):
        return tensor.detach()
    shape, strides, start = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    reached = tensor._spilled.flat()[start : start + max(0, last + 1)]
    # CUDA has staged pageable memory by the time it returns, so it need not be waited for.
    return reached.to(tensor.device, tensor.dtype, non_blocking=tensor.is_cuda).as_strided(shape, strides)


def weight_address(tensor: Tensor) -> int:
    """A number that is the same for tied weights, also where one of them is on disk."""
    if not isinstance(tensor, SpilledTensor):
        return address_of(tensor)
    values = tensor._spilled
    return id(values.extent) if values.source.expired() else values.source_address
