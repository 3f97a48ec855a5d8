"""Dataclasses to and from the dicts, lists and scalars that msgpack and JSON carry.

Unknown fields are ignored and missing ones take their defaults, so stored data survives new fields.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any], Any]


class MalformedError(ValueError):
    """The data does not have the shape of the class that it should describe."""


def to_plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    return {name: to_plain(getattr(value, name)) for name in value.__dataclass_fields__}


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
    if origin is dict:
        entry = _reader(arguments[1])
        return lambda data: {_checked(key, str): entry(value) for key, value in data.items()}
    if origin is Literal:
        return lambda data: arguments[arguments.index(data)]
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        fields = {name: _reader(field) for name, field in typing.get_type_hints(hint).items()}
        return lambda data: hint(**{key: fields[key](value) for key, value in data.items() if key in fields})
    if hint is Any:
        return lambda data: data
    accepted = (int, float) if hint is float else hint
    return lambda data: _checked(data, accepted)


def _checked(data: Any, accepted: type | tuple[type, ...]) -> Any:
    if not isinstance(data, accepted):
        raise TypeError(f"unexpected {type(data).__name__}")
    return data
