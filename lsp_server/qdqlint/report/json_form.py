"""The JSON form of conversions and lowerings: their fields, with the main figures also at the top."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from qdqlint.report.conversion import Conversion
from qdqlint.report.lowering import Lowering

SCHEMA = 1
_SAFE = {type(None), bool, int, str}
_INTERNAL = ("tree", "call_end", "override", "beaten_by", "call_orders", "distribution", "fingerprint")


def conversion_to_json(conversion: Conversion) -> dict[str, Any]:
    data: dict[str, Any] = _strict(conversion)
    data["name"] = conversion.name
    data["output"]["sqnr_db"] = _strict(conversion.output.sqnr_db)
    for layer, entry in zip(conversion.layers, data["layers"], strict=True):
        entry["local_sqnr_db"] = _strict(layer.local_sqnr_db)
        entry["propagated_sqnr_db"] = _strict(layer.propagated_sqnr_db)
        entry["weight_sqnr_db"] = _strict(layer.weight_sqnr_db)
    return data


def lowering_to_json(lowering: Lowering) -> dict[str, Any]:
    data: dict[str, Any] = _strict(lowering)
    data["name"] = lowering.name
    for stage, entry in zip(lowering.stages, data["stages"], strict=True):
        if stage.comparison:
            entry["comparison"]["mismatch"] = stage.comparison.is_mismatch
    return data


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, (tuple, list)):
        return [_strict(item) for item in value]
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    cls: Any = type(value)
    if names := _public_fields(cls):
        return {
            name: item if type(item := getattr(value, name)) in _SAFE else _strict(item) for name in names
        }
    return value


@cache
def _public_fields(cls: Any) -> tuple[str, ...]:
    return tuple(name for name in getattr(cls, "__dataclass_fields__", ()) if name not in _INTERNAL)
