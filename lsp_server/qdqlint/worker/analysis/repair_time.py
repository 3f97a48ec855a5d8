"""Estimates how long repairs take, from a timed float pass and the shapes of the layers."""

from __future__ import annotations

import math
import time

from qdqlint.report import Conversion
from qdqlint.report import repairs as keys
from qdqlint.report.repairs import Repairs
from qdqlint.worker.compare.model_pair import ModelPair, PassHook
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import float_pass

_PASSES = {keys.EQUALIZE: 2, keys.SMOOTH: 2, keys.ACTIVATION_RANGES: 22}
"""What each costs for a batch, in float passes."""
_PASSES_OF_A_FIT = 4
_COLUMN_S = 60e-6
"""Rounding goes through a layer's columns one by one."""
_RANGES_TRIED = 100
_SLOWEST_MAC_S = 1e-10
"""A small model's pass is all overhead, which says nothing about the speed of a large product."""


def estimated_s(
    repairs: Repairs, conversion: Conversion, models: ModelPair, batch: Batch, batches: float
) -> float:
    """For all possible repairs, fitted to that many batches like this one. In whole seconds."""
    started_at, used_s = time.perf_counter(), time.process_time()
    float_pass(models, batch, 0, PassHook(), False)
    # One short pass must not be charged with a moment in which other programs had the processor.
    pass_s = min(time.perf_counter() - started_at, time.process_time() - used_s)
    total_s = pass_s * batches * sum(_PASSES.get(key, 0) for key in repairs.possible)
    if keys.ROUNDING in repairs.possible:
        total_s += pass_s * batches * _PASSES_OF_A_FIT
        macs = [layer.macs / conversion.inputs.batches for layer in conversion.layers]
        mac_s = min(_SLOWEST_MAC_S, pass_s / max(1, sum(macs)))
        for weight in models.weights:
            if conversion.layers[weight.site.layer].op != "embedding":
                rows, *others = weight.value().shape
                columns = math.prod(others)
                moments = macs[weight.site.layer] * batches * (1 + columns / rows)
                solving = columns**3 + rows * columns * (2 * columns + _RANGES_TRIED)
                total_s += (moments + solving) * mac_s + columns * _COLUMN_S
    return float(math.ceil(total_s))
