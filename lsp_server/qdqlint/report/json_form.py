"""The JSON form of runs: the fields of the report, with the main figures also at the top of their object."""

from __future__ import annotations

import math
from typing import Any

from qdqlint.report.lowering import Lowering
from qdqlint.report.plain import to_plain
from qdqlint.report.run import Run

SCHEMA = 1
_SAFE = {type(None), bool, int, str}
_INTERNAL = ("tree", "call_end", "override", "beaten_by", "call_orders", "distribution")


def run_to_json(run: Run) -> dict[str, Any]:
    data = to_plain(run)
    data["name"] = run.name
    data["output"]["sqnr_db"] = run.output.sqnr_db
    for layer, entry in zip(run.layers, data["layers"], strict=True):
        entry["local_sqnr_db"] = layer.local_sqnr_db
        entry["propagated_sqnr_db"] = layer.propagated_sqnr_db
        entry["weight_sqnr_db"] = layer.weight_sqnr_db
    return dict(_strict(data))


def lowering_to_json(lowering: Lowering) -> dict[str, Any]:
    data = to_plain(lowering)
    data["name"] = lowering.name
    for stage, entry in zip(lowering.stages, data["stages"], strict=True):
        if stage.comparison:
            entry["comparison"]["mismatch"] = stage.comparison.is_mismatch
    return dict(_strict(data))


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, dict):
        return {
            key: item if type(item) in _SAFE else _strict(item)
            for key, item in value.items()
            if key not in _INTERNAL
        }
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
