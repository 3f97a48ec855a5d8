"""Dataclasses to and from the dicts, lists and scalars that msgpack and JSON carry.

Unknown fields are ignored and missing ones take their defaults, so stored data survives new fields.
"""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache, partial
from typing import Any, Literal, TypeVar

from qdqlint.report.gc_pause import gc_paused

T = TypeVar("T")
_Reader = Callable[[Any], Any]
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class MalformedError(ValueError):
    """The data does not have the shape of the class that it should describe."""


def plain_writer(omitted: Collection[str] = (), only_finite: bool = False) -> Callable[[Any], Any]:
    """Makes a `to_plain` that leaves the `omitted` fields out, and may write infinity and NaN as None."""
    as_is = _SCALARS - {float} if only_finite else _SCALARS

    @cache
    def fields_of(cls: Any) -> list[str] | None:
        fields = getattr(cls, "__dataclass_fields__", None)
        return None if fields is None else [name for name in fields if name not in omitted]

    def write(value: Any) -> Any:
        if only_finite and isinstance(value, float):
            return value if math.isfinite(value) else None
        cls: Any = type(value)
        if (names := fields_of(cls)) is not None:
            return {name: it if type(it := getattr(value, name)) in as_is else write(it) for name in names}
        if isinstance(value, (tuple, list)):
            return [item if type(item) in as_is else write(item) for item in value]
        return {key: write(item) for key, item in value.items()} if isinstance(value, dict) else value

    return write


to_plain = plain_writer()


@gc_paused()
def from_plain(cls: type[T], data: Any) -> T:
    try:
        return typing.cast(T, _reader(typing.cast(Any, cls))(data))
    except (TypeError, ValueError, AttributeError) as error:
        raise MalformedError(f"not a {cls.__name__}: {error}") from error


@cache
def _reader(hint: Any) -> _Reader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        (present,) = (_reader(argument) for argument in arguments if argument is not type(None))
        return lambda data: None if data is None else present(data)
    if origin is tuple and arguments[-1] is Ellipsis:
        item = _reader(arguments[0])
        return lambda data: tuple(map(item, _checked(data, list)))
    if origin is tuple:
        items = [_reader(argument) for argument in arguments]
        return lambda data: tuple(read(value) for read, value in zip(items, data, strict=True))
    if origin in (dict, Mapping):
        entry = _reader(arguments[1])
        return lambda data: {_checked(key, str): entry(value) for key, value in data.items()}
    if origin is Literal:
        return lambda data: arguments[arguments.index(data)]
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _class_reader(hint)
    if hint is Any:
        return lambda data: data
    accepted = (int, float) if hint is float else hint
    return lambda data: _checked(data, accepted)


def _class_reader(cls: type) -> _Reader:
    """Thousands of objects have the same keys and types of values, so each such shape is checked once."""
    hints_of = cache(partial(typing.get_type_hints, cls))  # A report has no object of many classes.

    @lru_cache(maxsize=256)
    def work_for(
        names: tuple[str, ...], kinds: tuple[type, ...]
    ) -> tuple[list[str], list[tuple[str, _Reader]]]:
        hints = hints_of()
        known = ((name, kind) for name, kind in zip(names, kinds, strict=True) if name in hints)
        nested = [(name, _reader(hints[name])) for name, kind in known if not _is_kept(hints[name], kind)]
        return [name for name in names if name not in hints], nested

    def read(data: Any) -> Any:
        unknown, nested = work_for(tuple(data), tuple(map(type, data.values())))
        fields = data.copy()
        for name in unknown:
            del fields[name]
        for name, reader in nested:
            fields[name] = reader(fields[name])
        return cls(**fields)

    return read


def _is_kept(hint: Any, kind: type) -> bool:
    """Whether any value of that type is what the hint asks for."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return kind in _SCALARS and kind in (typing.get_args(hint) if is_union else (hint,))


def _checked(data: Any, accepted: type | tuple[type, ...]) -> Any:
    if not isinstance(data, accepted):
        raise TypeError(f"unexpected {type(data).__name__}")
    return data
