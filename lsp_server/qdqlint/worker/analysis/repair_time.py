"""Estimates how long repairs take, from a timed float pass and the shapes of the layers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import torch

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
_MOST_TIMED_MACS = 2e10
"""A longer pass on a CPU is not run. Its time follows from that of one product of matrices."""
_TIMED_SIZE = 1024
_BEYOND_PRODUCTS = 1.3


def estimated_s(
    repairs: Repairs, conversion: Conversion, models: ModelPair, batch: Batch, batches: float
) -> float:
    """For all possible repairs, fitted to that many batches like this one. In whole seconds."""
    macs = [layer.macs / max(1, conversion.inputs.batches) for layer in conversion.layers]
    if sum(macs) > _MOST_TIMED_MACS and all(each.is_cpu for each in batch.tensors):
        matrix = torch.ones(_TIMED_SIZE, _TIMED_SIZE, device="cpu")
        pass_s = _time_s(lambda: matrix @ matrix) * _BEYOND_PRODUCTS * sum(macs) / _TIMED_SIZE**3
    else:
        pass_s = _time_s(lambda: float_pass(models, batch, 0, PassHook(), False))
    total_s = pass_s * batches * sum(_PASSES.get(key, 0) for key in repairs.possible)
    if keys.ROUNDING in repairs.possible:
        total_s += pass_s * batches * _PASSES_OF_A_FIT
        mac_s = min(_SLOWEST_MAC_S, pass_s / max(1, sum(macs)))
        for weight in models.weights:
            if conversion.layers[weight.site.layer].op != "embedding":
                rows, *others = weight.value().shape
                columns = math.prod(others)
                moments = macs[weight.site.layer] * batches * (1 + columns / rows)
                solving = columns**3 + rows * columns * (2 * columns + _RANGES_TRIED)
                total_s += (moments + solving) * mac_s + columns * _COLUMN_S
    return float(math.ceil(total_s))


def _time_s(work: Callable[[], object]) -> float:
    started_at, used_s = time.perf_counter(), time.process_time()
    work()
    # Short work must not be charged with a moment in which other programs had the processor.
    return min(time.perf_counter() - started_at, time.process_time() - used_s)
