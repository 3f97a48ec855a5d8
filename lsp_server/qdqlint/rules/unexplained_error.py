"""Finds where an error enters the model that the rounding in its layers does not account for."""

from __future__ import annotations

from qdqlint.report import Conversion, Layer
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.rules.finding import Cause
from qdqlint.rules.wording import decibels

UNEXPLAINED = "unexplained-error"
_FAR_DB = 15.0


def unexplained_error(conversion: Conversion, threshold_db: float) -> tuple[Layer, Cause] | None:
    """The first layer whose output is far worse in the quantized model than all rounding could make it."""
    layers, output_db = conversion.layers, conversion.output.sqnr_db
    alone = [layer.alone_sqnr_db for layer in layers if layer.alone_sqnr_db is not None]
    if output_db is None or not alone or conversion.history.is_changed:
        return None
    explained_db = sqnr_db(1, sum(map(noise_ratio, alone)))
    if output_db > min(threshold_db, explained_db - _FAR_DB):
        return None
    least_db = explained_db
    for layer in layers:
        if (propagated_db := layer.propagated_sqnr_db) is None:
            continue
        least_db = min(least_db, layer.local_sqnr_db or least_db)
        if propagated_db < min(threshold_db, least_db - _FAR_DB):
            return layer, Cause(
                UNEXPLAINED,
                f"all layers together would leave the output at an estimated {decibels(explained_db)}, so "
                "the rest comes from this one's kernel, or from an op ahead of it; run that op in float, "
                "or out of place if it writes into a tensor",
            )
        least_db = min(least_db, propagated_db)
    return None
