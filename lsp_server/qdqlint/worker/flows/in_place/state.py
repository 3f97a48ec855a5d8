"""Starts every pass from the same state, in a model whose `forward` changes its own attributes."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_NO_STATE = frozenset(vars(nn.Module())) - {"_buffers"}
_SCALARS = (int, float, bool, str, type(None))
_LARGE = 1 << 20
"""A tensor of more values is seldom state, and is copied only until a pass shows that it is none."""
_DEPTH = 4
_LONGEST = 4096
"""The items of a longer collection, such as a vocabulary, are not looked into."""


class ModelState:
    """The attributes and buffers of some models' modules, as they are now. Parameters are no state."""

    def __init__(self, *models: nn.Module) -> None:
        modules = (each for model in models for each in model.modules())
        copier = _Copier(lambda tensor: tensor.numel() <= _LARGE)
        self._start = {
            module: copier.attributes(_state_of(module))
            for module in modules
            if not isinstance(module, torch.jit.ScriptModule)
        }
        self._constant: set[int] = set()
        """The ids of the large tensors that a pass has left as they were."""

    @contextlib.contextmanager
    def restored(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Gives the modules a copy of that state, and afterwards what they had before."""
        copier = _Copier(self._may_change)
        before = {module: _state_of(module) for module in modules if module in self._start}
        try:
            for module in before:
                _set_state(module, copier.attributes(self._start[module]))
            yield
        finally:
            for module, state in before.items():
                _set_state(module, state)
        tensors = ((key, each) for key, each in copier.copies.items() if type(each) is Tensor)
        self._constant.update(key for key, each in tensors if not each._version)

    def _may_change(self, tensor: Tensor) -> bool:
        # Large integers are packed weights.
        return tensor.numel() <= _LARGE or (tensor.is_floating_point() and id(tensor) not in self._constant)


def _state_of(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if name not in _NO_STATE and not callable(x)}


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    for name in _state_of(module).keys() - state.keys():
        del vars(module)[name]
    vars(module).update(state)


class _Copier:
    """Copies tensors, collections, and the objects that hold tensors. What was one value stays one."""

    def __init__(self, is_wanted: Callable[[Tensor], bool]) -> None:
        self._is_wanted = is_wanted
        self.copies: dict[int, Any] = {}

    def attributes(self, values: dict[str, Any], depth: int = _DEPTH) -> dict[str, Any]:
        return {name: self._copy(value, depth) for name, value in values.items()}

    def _copy(self, value: Any, depth: int) -> Any:
        if type(value) in _SCALARS or not depth:
            return value
        if id(value) not in self.copies:
            self.copies[id(value)] = self._made(value, depth - 1)
        return self.copies[id(value)]

    def _made(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            if type(value) is not Tensor or _is_stored_weight(value) or not self._is_wanted(value):
                return value
            with torch.inference_mode(False):
                return value.detach().clone()
        if type(value) is set:
            return value.copy()
        if isinstance(value, dict | list | deque | tuple):
            return self._collection(value, depth if len(value) <= _LONGEST else 0)
        if type(value).__module__ == "numpy" and getattr(value, "size", _LARGE) < _LARGE:
            return copy.copy(value)
        if callable(value) or isinstance(value, ModuleType) or not _holds_tensors(value, depth):
            return value
        holder = copy.copy(value)
        vars(holder).update(self.attributes(vars(value), depth))
        return holder

    def _collection(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            items = [self._copy(item, depth) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if type(value).__module__ not in ("builtins", "collections"):  # It may refuse to be changed.
            return value
        duplicate = value.copy()
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value)) if depth else ():
            duplicate[key] = self._copy(item, depth)
        return duplicate


def _is_stored_weight(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool


def _holds_tensors(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor
    if type(value) in _SCALARS or not depth or callable(value):
        return False
    members = value if isinstance(value, dict | list | deque | tuple) else getattr(value, "__dict__", {})
    items = members.values() if isinstance(members, dict) else members
    return len(items) <= _LONGEST and any(_holds_tensors(item, depth - 1) for item in items)
