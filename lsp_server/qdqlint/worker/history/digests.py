"""Tells whether a model is still what it was, without running it."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Hashable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qdqlint.report.module_names import joined
from qdqlint.worker.compare.tensors import is_dense, memory_of
from qdqlint.worker.flows.in_place.shared_copies import is_plain
from qdqlint.worker.flows.in_place.spill import SpilledTensor, weight_address

Member = tuple[str, str]
"""The name of a module, and that of one of its attributes."""
Digest = dict[Member, Hashable]
"""Equal digests mean the same function. Unequal ones only mean that it has to be measured."""

_MOST_VALUES = 1 << 22
"""A larger tensor is known by an even sample of this many values."""
_OBSERVERS = {"ObserverBase", "AffineQuantizedObserverBase", "FakeQuantizeBase", "FakeQuantizerBase"}
_BOOKKEEPING = {*vars(nn.Module()), "meta", "_compiled_call_impl"} - {"_forward_hooks", "_forward_pre_hooks"}


class Checksum(NamedTuple):
    """Stands for a tensor's values, on whatever device they are."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Hashable


def checksum(tensor: Tensor) -> Checksum:
    values: Hashable
    if isinstance(tensor, SpilledTensor):
        values = weight_address(tensor)
    elif hasattr(tensor, "__tensor_flatten__"):
        values = tuple(checksum(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    elif not is_plain(tensor) or not is_dense(tensor) or tensor.is_meta:
        values = id(tensor)
    elif tensor.is_quantized:
        is_per_tensor = tensor.qscheme() == torch.per_tensor_affine
        values = (
            _crc(tensor.int_repr()),
            tensor.q_scale() if is_per_tensor else _crc(tensor.q_per_channel_scales()),
        )
    else:
        values = _crc(tensor)
    return Checksum(tuple(tensor.shape), tensor.dtype, values)


def _crc(tensor: Tensor) -> int:
    flat = tensor.detach().reshape(-1)
    # A stride that shares a factor with a dimension would never see some of the columns.
    strides = itertools.count(len(flat) // _MOST_VALUES + 1)
    stride = next(each for each in strides if math.gcd(each, len(flat) or 1) == 1)
    dense = flat[::stride].cpu().contiguous()
    return zlib.crc32(memory_of(dense)) if dense.nbytes else 0


def is_observer(module: nn.Module) -> bool:
    """Whether it is one of a library's observers or fake quantizers."""
    return any(
        cls.__name__ in _OBSERVERS and cls.__module__.startswith("torch") for cls in type(module).__mro__
    )


def is_inner_quantizer(name: str, module: nn.Module) -> bool:
    """Whether it is a child that rounds or observes for its layer, and so is no layer itself."""
    is_of_modelopt = any(cls.__name__ == "TensorQuantizer" for cls in type(module).__mro__)
    return is_of_modelopt or "activation_post_process" in name


def is_setting(value: Any) -> bool:
    """Whether it is a plain value, such as a norm's `eps` or a convolution's `stride`."""
    if type(value) in (tuple, list):
        return len(value) <= 16 and all(map(is_setting, value))
    return isinstance(value, bool | int | float | str)


def digest_of(model: nn.Module, with_observers: bool) -> Digest:
    return dict(_entries("", model, with_observers, set()))


def state_digest(model: nn.Module) -> Digest:
    """Only of what a call may write to, which leaves the parameters out."""
    tables = ((path, x) for path, module in model.named_modules() for x in (module._buffers, vars(module)))
    entries = ((path, name, value) for path, table in tables for name, value in table.items())
    return {(path, name): _mark(value) for path, name, value in entries if name not in _BOOKKEEPING}


def _entries(
    path: str, module: nn.Module, with_observers: bool, seen: set[int]
) -> Iterator[tuple[Member, Hashable]]:
    if not with_observers and is_observer(module):
        return
    yield (path, "__class__"), type(module).__name__
    if id(module) in seen:
        return
    seen.add(id(module))
    for table in (module._parameters, module._buffers, vars(module)):
        for name, value in table.items():
            value = _without_recorder(value) if name == "_forward_pre_hooks" else value
            if name not in _BOOKKEEPING and (mark := _mark(value)) is not None:
                yield (path, name), mark
    for name, child in module._modules.items():
        if child is not None:
            yield from _entries(joined(path, name), child, with_observers, seen)


def _without_recorder(hooks: Any) -> list[Any]:
    """The hook of `record_inputs` only looks on."""
    return [hook for hook in hooks.values() if type(hook).__name__ != "_InputRecorder"]


def _mark(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return checksum(value)
    if is_setting(value):
        return repr(value)
    if isinstance(value, MethodType):
        return id(value.__func__)
    # A kernel's packed weights are replaced as a whole, and never written to.
    if isinstance(value, FunctionType | BuiltinFunctionType | torch.ScriptObject):
        return id(value)
    return len(value) if isinstance(value, list | dict) else None


def differing(before: Digest, after: Digest) -> list[Member]:
    return [member for member in before | after if before.get(member) != after.get(member)]
