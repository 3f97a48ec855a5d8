"""`[tool.qdqlint.expect]`, checked."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from qdqlint.misspellings import SURELY_MEANT, did_you_mean, nearest
from qdqlint.report.lowering import STAGES, StageName

KEYS = ("min-sqnr-db", "max-partitions", *STAGES)
_BOUNDS = ("at-least", "at-most")
_TABLES = ("operators", "placeholder-dtypes", "operator-dtypes", "tosa-operators", "tosa-dtypes")
_ONLY_AT = {"annotations": "transformed", "tosa-operators": "lowered", "tosa-dtypes": "lowered"}
_DTYPE = re.compile(r"(q?u?int|b?float|complex)\d+\w*|bool")


@dataclass(frozen=True, slots=True)
class Bounds:
    """The range that a count must lie in. Both ends are included."""

    least: int = 0
    most: int | None = None

    def admit(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    def __str__(self) -> str:
        if self.least == self.most:
            return str(self.least or "no")
        if self.most is None:
            return f"at least {self.least}"
        return f"{self.least} to {self.most}" if self.least else f"at most {self.most}"


@dataclass(frozen=True, slots=True)
class ExpectedCount:
    """How often an operator or a dtype must occur in one stage."""

    stage: StageName
    table: str
    """The field of `Stage` that holds the counts."""
    name: str
    bounds: Bounds


@dataclass(frozen=True, slots=True)
class ExpectedAnnotations:
    """How many ops must have these qspecs. None matches anything."""

    op: str | None
    inputs: tuple[str, ...] | None
    output: str | None
    bounds: Bounds


@dataclass(frozen=True, slots=True)
class Expectations:
    """What the user demands of every conversion and lowering."""

    min_sqnr_db: float | None = None
    max_partitions: int | None = None
    counts: tuple[ExpectedCount, ...] = ()
    annotations: tuple[ExpectedAnnotations, ...] = ()


def read_expectations(value: Any) -> Expectations:
    """Raises a `ValueError` whose text goes on from the setting's name."""
    table = _table(value, "", KEYS)
    sqnr_db, partitions = table.get("min-sqnr-db"), table.get("max-partitions")
    if sqnr_db is not None and (type(sqnr_db) not in (int, float) or not math.isfinite(sqnr_db)):
        raise _wrong("min-sqnr-db", "a number", sqnr_db)
    counts = [each for stage in STAGES if stage in table for each in _counts(stage, table[stage])]
    annotations = table.get("transformed", {}).get("annotations", [])
    if not isinstance(annotations, list):
        raise _wrong("transformed.annotations", "a list of tables", annotations)
    return Expectations(
        sqnr_db,
        None if partitions is None else _count(partitions, "max-partitions"),
        tuple(counts),
        tuple(map(_annotations, annotations)),
    )


def _counts(stage: StageName, value: Any) -> Iterator[ExpectedCount]:
    for key, entries in _table(value, stage, (*_TABLES, "present", "absent", "annotations")).items():
        path = f"{stage}.{key}"
        if _ONLY_AT.get(key, stage) != stage:
            raise ValueError(f"has `{path}`, but only the `{_ONLY_AT[key]}` stage has those")
        if key in ("present", "absent"):
            bounds = Bounds(least=1) if key == "present" else Bounds(most=0)
            yield from (ExpectedCount(stage, "operators", name, bounds) for name in _strings(entries, path))
        elif key in _TABLES:
            for name, count in _flattened(_table(entries, path)):
                if key in ("placeholder-dtypes", "operator-dtypes") and not _DTYPE.fullmatch(name):
                    raise ValueError(f"has `{name}` in `{path}`, which is no dtype like `int8` or `float32`")
                spelled = name.upper() if key.startswith("tosa") else name
                yield ExpectedCount(stage, key.replace("-", "_"), spelled, _bounds(count, f"{path}.{name}"))


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted `aten.add.Tensor = 1` as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict) and value and not value.keys() & _BOUNDS:
            nearly = [
                each for each in value if each in ("min", "max") or nearest(each, _BOUNDS, SURELY_MEANT)
            ]
            if nearly:
                raise ValueError(f"has `{prefix}{key}.{min(nearly)}`; bounds are `at-least` and `at-most`")
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _annotations(value: Any) -> ExpectedAnnotations:
    path = "transformed.annotations"
    table = _table(value, path, ("op", "inputs", "output", "count"))
    for key in ("op", "output"):
        if not isinstance(table.get(key, ""), str):
            raise _wrong(f"{path}.{key}", "a string", table[key])
    if "count" not in table:
        raise ValueError(f"has an entry of `{path}` without a `count`")
    inputs = _strings(table["inputs"], f"{path}.inputs") if "inputs" in table else None
    bounds = _bounds(table["count"], f"{path}.count")
    return ExpectedAnnotations(table.get("op"), inputs, table.get("output"), bounds)


def _bounds(value: Any, path: str) -> Bounds:
    if not (isinstance(value, dict) and value):
        return Bounds(_count(value, path), value)
    limits = _table(value, path, _BOUNDS)
    counts = {key: _count(limit, f"{path}.{key}") for key, limit in limits.items()}
    bounds = Bounds(counts.get("at-least", 0), counts.get("at-most"))
    if not bounds.admit(bounds.least):
        raise ValueError(f"has `{path}`, whose `at-least` is above its `at-most`")
    return bounds


def _count(value: Any, path: str) -> int:
    if type(value) is not int or value < 0:
        raise _wrong(path, "a whole number from 0", value)
    return value


def _strings(value: Any, path: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(each, str) and each for each in value):
        raise _wrong(path, "a list of names", value)
    return tuple(value)


def _table(value: Any, path: str, keys: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(path, "a table", value)
    for key in value if keys else ():
        if key not in keys:
            raise ValueError(f"has the unknown key `{f'{path}.{key}'.lstrip('.')}`{did_you_mean(key, keys)}")
    return value


def _wrong(path: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"has `{path}`, which " * bool(path) + f"must be {wanted}, not {value!r}")
