"""The data that repairs are fitted to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The arguments and keywords of one call of a model."""

_MOST_RECORDED_BATCHES = 128
_MOST_RECORDED_BYTES = 256 << 20


def as_calls(batches: Iterable[Any], rows: int | None = None) -> list[Call]:
    """A batch is a tensor, a tuple of arguments, a mapping of keywords, or an item of `record_inputs`.

    With `rows`, only the first rows of each batch are kept.
    """
    calls = [_as_call(batch) for batch in batches]
    if not calls:
        raise ValueError("repairs need at least one batch")
    return calls if rows is None else [_first_rows(call, rows) for call in calls]


def _as_call(batch: Any) -> Call:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if not isinstance(batch, (tuple, list)):
        return (batch,), {}
    if len(batch) == 2 and isinstance(batch[0], tuple) and isinstance(batch[1], dict):
        return batch[0], batch[1]
    return tuple(batch), {}


def _tensors_of(call: Call) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]


def _size_in_bytes(tensor: Tensor) -> int:
    """Of a sparse tensor, only the values count."""
    tensor = tensor.coalesce() if tensor.is_sparse else tensor
    return (tensor if tensor.layout == torch.strided else tensor.values()).nbytes


def row_count(call: Call) -> int:
    return next((len(tensor) for tensor in _tensors_of(call) if tensor.ndim), 0)


def _first_rows(call: Call, rows: int) -> Call:
    size = (row_count(call),)
    cut: Call = tree_map_only(Tensor, lambda each: each[:rows] if each.shape[:1] == size else each, call)
    return cut


def repeat_first_rows(call: Call, rows: int) -> Call:
    """A batch of the same shape that holds nothing but its first rows."""
    count = row_count(call)
    order = [index % rows for index in range(count)]
    filled: Call = tree_map_only(
        Tensor, lambda each: each[order] if each.shape[:1] == (count,) else each, call
    )
    return filled


def copy_of_call(call: Call) -> Call:
    """A script may refill a tensor, and a model may write into its input."""
    copied: Call = tree_map_only(Tensor, lambda each: each.detach().clone(), call)
    return copied


class _InputRecorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._bytes = 0

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(self.calls) < _MOST_RECORDED_BATCHES and self._bytes < _MOST_RECORDED_BYTES:
            self.calls.append(copy_of_call((args, kwargs)))
            self._bytes += sum(map(_size_in_bytes, _tensors_of(self.calls[-1])))


def record_inputs(prepared: nn.Module) -> list[Call]:
    """Gives a list that fills with the model's first batches while it is calibrated."""
    recorder = _InputRecorder()
    prepared.register_forward_pre_hook(recorder, with_kwargs=True)
    return recorder.calls


def recorded_inputs(prepared: nn.Module) -> list[Call]:
    """The list of `record_inputs`, for code that has only the model. Empty if none was recorded."""
    hooks = prepared._forward_pre_hooks.values()
    return next((hook.calls for hook in hooks if isinstance(hook, _InputRecorder)), [])


def stop_recording(prepared: nn.Module) -> None:
    for key, hook in list(prepared._forward_pre_hooks.items()):
        if isinstance(hook, _InputRecorder):
            del prepared._forward_pre_hooks[key], prepared._forward_pre_hooks_with_kwargs[key]
