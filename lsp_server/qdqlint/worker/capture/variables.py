"""Sketches the tensors that a frame's variables hold, so that batches can later be traced back to them.

It runs none of the user's code and holds on to none of their objects.
"""

from __future__ import annotations

import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, dataloader

from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.patching import wrap_if_present
from qdqlint.worker.capture.run_state import state

MOST_ITEMS = 64
_MOST_FIELDS = 16
_MOST_ROWS = 1024
_VALUES_PER_ROW = 64
_DEPTH = 2


@dataclass(frozen=True, eq=False)
class Sketch:
    """A few values from each of a tensor's first rows."""

    shape: tuple[int, ...]
    device: str
    rows: Tensor

    @staticmethod
    def of(tensor: Tensor) -> Sketch:
        rows = torch.atleast_1d(tensor.detach())[:_MOST_ROWS]
        rows = rows.reshape(len(rows), -1)
        sampled = rows[:, :: (rows.shape[1] // _VALUES_PER_ROW) | 1]
        return Sketch(tuple(tensor.shape), str(tensor.device), sampled.to("cpu", copy=True))

    def holds(self, part: Sketch, start: int = 0) -> bool:
        """Whether `part` is its rows from `start` on."""
        is_alike = self.shape[1:] == part.shape[1:] and self.rows.dtype == part.rows.dtype
        return is_alike and self.rows[start : start + len(part.rows)].equal(part.rows)


Sketches = dict[str, Sketch]
"""By the code that leads to each tensor, such as `[0]` or `encoded["input_ids"]`."""


@dataclass
class Series:
    """A list, a tuple or a loader, with the tensors of its first items."""

    length: int
    items: list[Sketches] = field(default_factory=list)
    is_loader: bool = False


@dataclass
class Variables:
    """What a frame could see at one moment, by the code that gives it there."""

    tensors: Sketches = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)

    @staticmethod
    def of(frame: FrameType) -> Variables:
        unbound = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}
        shared = {name: each for name, each in frame.f_globals.items() if name not in unbound}
        values = {name: each for name, each in (shared | dict(frame.f_locals)).items() if name.isidentifier()}
        if "self" in unbound and type(own := getattr(values.get("self"), "__dict__", None)) is dict:
            values |= {f"self.{name}": each for name, each in own.items()}
        found = Variables()
        for name, value in values.items():
            if not name.startswith("_"):
                found._add(name, value, _DEPTH)
        return found

    def _add(self, code: str, value: Any, depth: int) -> None:
        if _is_data(value):
            self.tensors[code] = Sketch.of(value)
        elif type(value) in (list, tuple) and value and _sketches(value[0]):
            self.series[code] = Series(len(value), list(map(_sketches, value[:MOST_ITEMS])))
        elif issubclass(type(value), DataLoader) and _is_repeatable(value):
            self.series[code] = state().part(_Loaders).follow(value)
        for step, member in _members(value) if depth else ():
            self._add(code + step, member, depth - 1)


def _is_data(value: Any) -> bool:
    is_tensor = (
        issubclass(type(value), Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    if not is_tensor or isinstance(value, torch.nn.Parameter):
        return False
    is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)
    return bool(is_dense and value.numel())


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), UserDict):  # Such as what a tokenizer returns.
        value = vars(value).get("data")
    if issubclass(type(value), dict) and dict.__len__(value) <= _MOST_FIELDS:
        named = ((key, each) for key, each in dict.items(value) if type(key) is str and key.isidentifier())
        yield from ((f'["{key}"]', each) for key, each in named)
    elif (type(value) is list or issubclass(type(value), tuple)) and len(value) <= _MOST_FIELDS:
        yield from ((f"[{index}]", each) for index, each in enumerate(value))


def _sketches(value: Any, code: str = "", depth: int = _DEPTH) -> Sketches:
    if _is_data(value):
        return {code: Sketch.of(value)}
    inner = (_sketches(each, code + step, depth - 1) for step, each in (_members(value) if depth else ()))
    return {path: sketch for each in inner for path, sketch in each.items()}


def _is_repeatable(loader: DataLoader[Any]) -> bool:
    """One that shuffles would give a repair other batches than the script, and change the script's too."""
    batches = loader.batch_sampler
    sampler = (
        batches.sampler if type(batches) is BatchSampler else loader.sampler if batches is None else None
    )
    return type(sampler) is SequentialSampler


class _Loaders:
    """To read a loader would run the user's code. So its batches are sketched when the script reads them."""

    def __init__(self) -> None:
        self._series: weakref.WeakKeyDictionary[Any, Series] = weakref.WeakKeyDictionary()
        wrap_if_present(dataloader, "_BaseDataLoaderIter.__next__", self._next)

    def follow(self, loader: DataLoader[Any]) -> Series:
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        return self._series.setdefault(sampler, Series(0, is_loader=True))

    def _next(self, real: Callable[[Any], Any], iterator: Any) -> Any:
        item = real(iterator)
        series = next((x for sampler, x in self._series.items() if sampler is iterator._index_sampler), None)
        if series and (run := listener()) and len(series.items) == iterator._num_yielded - 1 < MOST_ITEMS:
            with run.recording():
                series.length = len(iterator)
                series.items.append(_sketches(item))
        return item
