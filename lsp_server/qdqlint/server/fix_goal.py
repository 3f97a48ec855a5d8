"""The arguments of `qdqlint.fix` that say what to reach."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.planner.goal import Goal
from qdqlint.planner.size_limit import SizeLimit
from qdqlint.rules.wording import listed
from qdqlint.session.fixing.fixer import goal_of
from qdqlint.settings import Settings

_KEYS = ("targetSqnr", "targetMetric", "targetKl", "maxSize", "allowFloat", "noRepairs")


def goal_from(arguments: Sequence[Any], settings: Settings) -> Goal:
    """`[target_sqnr_db?, target_metric?, goals?]`. With none of them, the target is the threshold."""
    sqnr_db, metric, goals = (*arguments, None, None, None)[:3]
    if not (goals is None or isinstance(goals, dict)):
        raise JsonRpcInvalidParams('The fourth argument must be an object, such as {"maxSize": "+5%"}.')
    if sqnr_db is None and metric is None and goals is None:
        sqnr_db = settings.sqnr_threshold_db
    given: dict[str, Any] = {}
    for name, value in (("targetSqnr", sqnr_db), ("targetMetric", metric), *(goals or {}).items()):
        key = _key_of(name)
        if value is None:
            continue
        if key in given and given[key] != value:
            raise JsonRpcInvalidParams(f"{key} is given twice, as {given[key]!r} and as {value!r}.")
        given[key] = value
    sqnr_db, metric, divergence = (_target(key, given.get(key)) for key in _KEYS[:3])
    if divergence is not None and divergence <= 0:
        raise JsonRpcInvalidParams("targetKl must be more than 0.")
    allows_float, no_repairs = (_switch(key, given.get(key, False)) for key in _KEYS[4:])
    max_size = _size_limit(given.get("maxSize"))
    return goal_of(settings, sqnr_db, metric, divergence, max_size, allows_float, not no_repairs)


def _key_of(name: str) -> str:
    """It may be spelled as the flag is."""
    letters = name.replace("-", "").replace("_", "").lower()
    if not (key := next((key for key in _KEYS if key.lower() == letters), None)):
        raise JsonRpcInvalidParams(f"There is no goal {name!r}. The goals are {listed(_KEYS, len(_KEYS))}.")
    return key


def _switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise JsonRpcInvalidParams(f"{key} must be true or false, not {value!r}.")
    return value


def _target(key: str, value: Any) -> float | None:
    if value is not None and not (type(value) in (int, float) and abs(value) <= sys.float_info.max):
        raise JsonRpcInvalidParams(f"A target must be a number, but {key} is {value!r}.")
    return None if value is None else float(value)


def _size_limit(value: Any) -> SizeLimit | None:
    """A number counts bytes."""
    try:
        return None if value is None else SizeLimit.parse(str(value))
    except ValueError as error:
        raise JsonRpcInvalidParams(f"maxSize: {error}.") from None
