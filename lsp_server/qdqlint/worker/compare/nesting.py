"""Walks and rebuilds the containers and the objects in which a model takes and returns its data.

A *data object* is one of a Python class that holds nothing but data, such as a graph or a distribution.
Any other object is a leaf, and is neither looked into nor copied.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

PLAIN = (int, float, str, bytes, Enum, PurePath)
"""Values whose `repr` is their content."""
_NOT_COPIED = (NoneType, type, FunctionType, BuiltinFunctionType, weakref.ref, torch.dtype, torch.device)
_MOST_PARTS = 10_000
"""A larger object is a vocabulary or a data set, and not one batch."""

_Leaf = type | tuple[type, ...]


class Array(ABC):
    """What NumPy can read, such as its own arrays and PIL's images. torch does not bring NumPy along."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "__array_interface__")

    @abstractmethod
    def tobytes(self) -> bytes: ...


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_leaves(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list | deque):
        fields = getattr(value, "_fields", None)
        for index, item in enumerate(value):
            yield from named_leaves(item, f"{name}.{fields[index]}" if fields else f"{name}[{index}]")
    elif _is_a_dataclass_instance(value):
        for entry in dataclasses.fields(value):
            yield from named_leaves(getattr(value, entry.name), f"{name}.{entry.name}")
    else:
        yield from _leaves_of_data_object(value, name, Tensor) or [(name, value)]


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    return (each for each in named_leaves(value, name) if isinstance(each[1], Tensor))


def map_tensors(change: Callable[[Any], Any], value: Any, leaf: _Leaf = Tensor) -> Any:
    if isinstance(value, leaf):
        return change(value)
    if isinstance(value, tuple | list | deque) and not isinstance(value, torch.Size):
        items = [map_tensors(change, item, leaf) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_tensors(change, item, leaf) for key, item in value.items()}
        if type(value) is dict or not hasattr(value, "__setitem__"):
            return entries
        mapping: Any = copy.copy(value)
        for key, item in entries.items():
            mapping[key] = item
        return mapping
    if _is_a_dataclass_instance(value):
        instance = copy.copy(value)
        for entry in dataclasses.fields(value):
            object.__setattr__(instance, entry.name, map_tensors(change, getattr(value, entry.name), leaf))
        return instance
    if not isinstance(value, Tensor) and (
        held := [each for _, each in _leaves_of_data_object(value, "", leaf)]
    ):
        # A class knows best how its parts refer to each other, so it makes the copy around the new leaves.
        memo = {id(each): change(each) if isinstance(each, leaf) else each for each in held}
        return copy.deepcopy(value, memo) if any(isinstance(each, leaf) for each in held) else value
    return value


def with_replaced(value: Any, old: Iterable[Tensor], new: Iterable[Tensor]) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), value)


def _is_a_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _leaves_of_data_object(root: Any, name: str, leaf: _Leaf) -> list[tuple[str, Any]]:
    """Empty unless it is one. A tensor that it holds twice comes once, by its shortest path."""
    if _attributes(root) is None:
        return []
    leaves: list[tuple[str, Any]] = []
    seen, queue = set(), [(name, root)]
    for path, value in queue:
        if isinstance(value, PLAIN):
            leaves.append((path, value))
        elif not (isinstance(value, _NOT_COPIED) or id(value) in seen):
            seen.add(id(value))
            if isinstance(value, (Tensor, Array, leaf)):
                leaves.append((path, value))
            elif (parts := _parts(value, path)) is None or len(queue) + len(parts) > _MOST_PARTS:
                return []
            else:
                queue += parts
    return leaves


def _parts(value: Any, name: str) -> list[tuple[str, Any]] | None:
    """None for what is not known to be data."""
    if isinstance(value, dict | tuple | list | deque | set | frozenset):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", x) for key, x in items] if len(value) <= _MOST_PARTS else None
    attributes = _attributes(value)
    return None if attributes is None else [(f"{name}.{key}", each) for key, each in attributes.items()]


def _attributes(value: object) -> dict[str, Any] | None:
    """None for a class written in C, whose state no attribute shows, and for a model or its cache."""
    kind: Any = type(value)
    if kind.__new__ not in (object.__new__, SimpleNamespace.__new__) or isinstance(value, nn.Module | Array):
        return None
    if any("Cache" in each.__name__ for each in kind.__mro__):
        return None
    members = (x for each in kind.__mro__ if "__slots__" in vars(each) for x in vars(each).items())
    slots = {name: getattr(value, name, None) for name, x in members if inspect.ismemberdescriptor(x)}
    return vars(value) | slots if kind.__dictoffset__ else slots or None
