"""Batches of tokens as plain data, so that a trial can be compared on the very ones of an earlier run."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qdqlint.worker.capture.batches import StoredBatch
from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.tensors import Batch, is_dense, torch_name

_MOST_BYTES = 2 << 20
_DTYPES = {str(each): each for each in (torch.int64, torch.int32, torch.bool)}


def as_json(batches: Sequence[StoredBatch]) -> tuple[str, ...]:
    """Empty unless all of them are tokens, masks and plain options, and small."""
    if sum(each.size for each in batches) > _MOST_BYTES:
        return ()
    loaded = [each.load() for each in batches]
    if not all(_is_plain(value) for each in loaded for value in (*each.args, *each.kwargs.values())):
        return ()
    return tuple(map(_encoded, loaded))


def from_json(text: str) -> Batch:
    args, kwargs, random_state, *casts = json.loads(text)
    state = random_state and torch.frombuffer(bytearray.fromhex(random_state), dtype=torch.uint8).clone()
    autocast = Autocast(tuple((device_type, getattr(torch, dtype)) for device_type, dtype in casts))
    kwargs = {name: _value_of(x) for name, x in kwargs.items()}
    return Batch(tuple(map(_value_of, args)), kwargs, state, autocast=autocast)


def _is_plain(value: Any) -> bool:
    if type(value) is Tensor:
        return str(value.dtype) in _DTYPES and is_dense(value)
    return value is None or type(value) in (bool, int, float, str)


def _encoded(batch: Batch) -> str:
    def fields(tensor: Tensor) -> list[Any]:
        return [tensor.flatten().tolist(), tensor.shape, str(tensor.dtype), str(tensor.device)]

    state = None if batch.random_state is None else bytes(batch.random_state.tolist()).hex()
    casts = [(device_type, torch_name(dtype)) for device_type, dtype in batch.autocast.dtypes]
    return json.dumps([batch.args, batch.kwargs, state, *casts], default=fields, separators=(",", ":"))


def _value_of(plain: Any) -> Any:
    if not isinstance(plain, list):
        return plain
    values, shape, dtype, device = plain
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=_DTYPES[dtype], device=device).view(shape)
