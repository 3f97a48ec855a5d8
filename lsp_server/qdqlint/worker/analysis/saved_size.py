"""The size of a model's checkpoint, worked out without reading its tensors or writing a file."""

from __future__ import annotations

import io
import pickle
from collections import Counter
from itertools import accumulate
from typing import Any

import torch
from torch import fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from qdqlint.worker.capture.stand_ins import stand_in
from qdqlint.worker.compare.tensors import torch_name

_ALIGNMENT = 64
_LOCAL_HEADER, _DESCRIPTOR, _DIRECTORY_ENTRY, _DIRECTORY_END = 34, 16, 46, 98
_FIXED_RECORDS = {
    ".format_version": 1,
    ".storage_alignment": 2,
    "byteorder": 6,
    "version": 2,
    ".data/serialization_id": 40,
}
_HELD_BYTES = 1 << 24


def saved_size(model: nn.Module) -> tuple[int, dict[str, int]]:
    """The bytes that `torch.save(model.state_dict(), …)` writes, and those of its tensors by dtype.

    It goes module by module, since a packed kernel unpacks its weight to save it.
    """
    description = io.BytesIO()
    pickler = _StorageCounter(description)
    for name, module in model.named_modules(remove_duplicate=False):
        state: dict[str, Any] = {}
        stand_in(module)._save_to_state_dict(state, f"{name}." if name else "", False)
        pickler.add((state, name, {"version": module._version}))
    records = {"data.pkl": description.tell(), **_FIXED_RECORDS}
    records |= {f"data/{index}": size for index, size in enumerate(pickler.sizes)}
    return _zip_size(records), dict(pickler.by_dtype.most_common())


def unused_size(model: nn.Module) -> int:
    """The bytes of the parameters that a graph holds and never reads. Only a graph tells."""
    if not isinstance(model, fx.GraphModule):
        return 0
    read = {
        node.target for node in model.graph.nodes if node.op in ("get_attr", "call_module") and node.users
    }
    sizes: dict[int, int] = {}
    used = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        sizes[id(parameter)] = parameter.numel() * parameter.element_size()
        if read.intersection(accumulate(name.split("."), "{}.{}".format)):
            used.add(id(parameter))
    return sum(size for key, size in sizes.items() if key not in used)


class _StorageCounter(pickle.Pickler):
    """Pickles as `torch.save` does, and only counts the storages. One that tensors share counts once."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.sizes: list[int] = []
        self.by_dtype: Counter[str] = Counter()
        self._keys: dict[StorageWeakRef, str] = {}
        self._held_bytes = 0

    def add(self, value: Any) -> None:
        self.dump(value)
        if self._held_bytes > _HELD_BYTES:  # A pickler keeps all that it has seen alive.
            self.clear_memo()
            self._held_bytes = 0

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):
            storage, dtype = value._untyped_storage, torch_name(value.dtype)
        elif isinstance(value, torch.UntypedStorage):
            storage, dtype = value, "other dtypes"
        else:
            return None
        if (identity := StorageWeakRef(storage)) not in self._keys:
            self._keys[identity] = str(len(self.sizes))
            self.sizes.append(storage.nbytes())
            self.by_dtype[dtype.removeprefix("q")] += storage.nbytes()
            self._held_bytes += storage.nbytes()
        return "storage", type(storage), self._keys[identity], "cpu", storage.nbytes()


def _zip_size(records: dict[str, int]) -> int:
    end = directory = 0
    for name, size in records.items():
        path = len(f"archive/{name}")
        end += _LOCAL_HEADER + path
        end += -end % _ALIGNMENT + size + _DESCRIPTOR
        directory += _DIRECTORY_ENTRY + path
    return end + directory + _DIRECTORY_END
