"""The JSON form of conversions and lowerings: their fields, with the main figures also at the top."""

from __future__ import annotations

from typing import Any

from qdqlint.report.conversion import Conversion
from qdqlint.report.inventory import impact_by_op
from qdqlint.report.lowering import Lowering
from qdqlint.report.output_state import state_of
from qdqlint.report.serialization import plain_writer

SCHEMA = 1
_INTERNAL = (
    *("tree", "call_end", "override", "beaten_by", "call_orders", "distribution", "fingerprint"),
    *("formats", "ratios", "planning_losses", "input_group", "samples", "cross_terms"),
    *("prepared_at", "fitted_batches", "fitted_rows", "needs_eval"),
)
_strict = plain_writer(omitted=_INTERNAL, only_finite=True)


def conversion_to_json(conversion: Conversion) -> dict[str, Any]:
    data: dict[str, Any] = _strict(conversion)
    data["name"] = conversion.name
    data["packed_bytes"] = conversion.weight_bytes if conversion.layers else None
    data |= data.pop("inventory")
    del data["repairs"]["data"]
    data["impact_by_op"] = _strict(impact_by_op(conversion.layers))
    data["output"]["sqnr_db"] = _strict(conversion.output.sqnr_db)
    data["output"]["state"] = state_of(conversion.output)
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
