"""Sketches the tensors that a frame's variables hold, so that batches can later be traced back to them.

It runs none of the user's code and holds on to none of their objects.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from qdqlint.worker.compare.tensors import is_dense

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


_Follow = Callable[[Any], Series | None]
"""Gives the series of a loader."""


@dataclass
class Variables:
    """What a frame could see at one moment, by the code that gives it there."""

    tensors: Sketches = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)

    @staticmethod
    def of(frame: FrameType, follow: _Follow) -> Variables:
        unbound = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}
        shared = {name: each for name, each in frame.f_globals.items() if name not in unbound}
        values = {name: each for name, each in (shared | dict(frame.f_locals)).items() if name.isidentifier()}
        if "self" in unbound and type(own := getattr(values.get("self"), "__dict__", None)) is dict:
            values |= {f"self.{name}": each for name, each in own.items()}
        found = Variables()
        for name, value in values.items():
            if not name.startswith("_"):
                found._add(name, value, follow, _DEPTH)
        return found

    def _add(self, code: str, value: Any, follow: _Follow, depth: int) -> None:
        if _is_data(value):
            self.tensors[code] = Sketch.of(value)
        elif type(value) in (list, tuple) and value and sketches_of(value[0]):
            self.series[code] = Series(len(value), list(map(sketches_of, value[:MOST_ITEMS])))
        elif series := follow(value):
            self.series[code] = series
        for step, member in _members(value) if depth else ():
            self._add(code + step, member, follow, depth - 1)


def _is_data(value: Any) -> bool:
    is_tensor = (
        issubclass(type(value), Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    if not is_tensor or isinstance(value, torch.nn.Parameter):
        return False
    return is_dense(value) and not (value.is_quantized or value.is_meta) and value.numel() > 0


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), UserDict):  # Such as what a tokenizer returns.
        value = vars(value).get("data")
    if issubclass(type(value), dict) and dict.__len__(value) <= _MOST_FIELDS:
        named = ((key, each) for key, each in dict.items(value) if type(key) is str and key.isidentifier())
        yield from ((f'["{key}"]', each) for key, each in named)
    elif (type(value) is list or issubclass(type(value), tuple)) and len(value) <= _MOST_FIELDS:
        yield from ((f"[{index}]", each) for index, each in enumerate(value))


def sketches_of(value: Any, code: str = "", depth: int = _DEPTH) -> Sketches:
    if _is_data(value):
        return {code: Sketch.of(value)}
    inner = (sketches_of(each, code + step, depth - 1) for step, each in (_members(value) if depth else ()))
    return {path: sketch for each in inner for path, sketch in each.items()}
