"""Finds the repairs that fit a conversion's flow, model and data, and how to divide the data for them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from torch.utils._pytree import tree_leaves

from qdqlint.report import Conversion
from qdqlint.report import repairs as keys
from qdqlint.report.repairs import EQUALIZE, REPAIRS, Repairs
from qdqlint.worker.analysis.batch_selection import LazyBatches
from qdqlint.worker.analysis.data_expression import find_data
from qdqlint.worker.analysis.random_inputs import are_noise
from qdqlint.worker.analysis.repair_time import estimated_s
from qdqlint.worker.capture.batches import StoredBatch
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.repairs import Repairable
from qdqlint.worker.compare.tensors import Batch, is_dense

_SET_INPUTS = 'set `inputs = "file.py:function"` to a function that returns some batches of real data'
_NOT_CALIBRATED = "the prepared model is given no usable data"
_CALIBRATED_ON_NOISE = (
    "the model is calibrated on noise, which is no data to fit to; calibrate it on real inputs"
)
_NOISE = f"the inputs are noise, which is no data to fit to; {_SET_INPUTS}"
_NO_VARIABLE = f"no variable holds the model's inputs where it is quantized; {_SET_INPUTS}"
_ONE_INPUT = "a single input cannot serve both to fit a repair and to judge it; give the model more"


def with_options(
    conversion: Conversion, captured: CapturedConversion, compared: Sequence[StoredBatch]
) -> Repairs:
    """Adds to `conversion.repairs`. `compared` are the batches of the headline, in the script's order."""
    if (own := captured.description.repairs).possible or own.limit:  # The library's are preferred to ours.
        return replace(conversion.repairs, possible=own.possible, limit=own.limit)
    if not (repairable := captured.repairable) or captured.fake_quantized:
        return conversion.repairs
    possible = set(_of_use(conversion, repairable)).intersection(repairable.keys)
    repairs = replace(
        conversion.repairs,
        possible=tuple(key for key in REPAIRS if key in possible),
        prepared_at=repairable.prepared_at,
    )
    if not possible:
        return repairs
    if obstacle := repairable.obstacle():
        return replace(repairs, possible=(), limit=obstacle)
    calibration, count = conversion.calibration, len(compared)
    indices: Sequence[int | None] = range(count)
    if repairable.prepared_at:
        if not (calibration and captured.calibration and compared) or calibration.fault:
            return replace(repairs, possible=(), limit=_NOT_CALIBRATED)
        order = {each.key: index for index, each in enumerate(captured.calibration.stored)}
        indices, count = [order.get(each.key) for each in compared], len(order)
        limit = _CALIBRATED_ON_NOISE if calibration.noise else None
    else:
        limit = _NOISE if are_noise(LazyBatches(compared)) else None
        if conversion.inputs.origin != "setting":
            if not (data := repairable.variables and find_data(repairable.variables, LazyBatches(compared))):
                return replace(repairs, possible=(), limit=limit or _NO_VARIABLE)
            repairs, indices = replace(repairs, data=data.code), data.indices
        elif not compared:
            return replace(repairs, possible=(), limit=_NO_VARIABLE)

    batch = compared[0].load()
    repairs = replace(repairs, limit=limit) if limit else _divided(repairs, indices, _separable_rows(batch))
    if repairs.limit:
        repairs = replace(repairs, possible=(EQUALIZE,) * (EQUALIZE in possible))
    if not repairs.possible:
        return repairs
    fitted = (repairs.fitted_batches or count) * (repairs.fitted_rows or batch.samples) / batch.samples
    return replace(repairs, estimated_s=estimated_s(repairs, conversion, captured.models, batch, fitted))


def _of_use(conversion: Conversion, repairable: Repairable) -> Iterator[str]:
    weights = [(x, x.weight_qparams) for x in conversion.layers if x.weight_qparams and x.op != "embedding"]
    rounded = [(layer, qparams) for layer, qparams in weights if "int" in qparams.dtype]
    inputs = [each for layer in conversion.layers for each in layer.input_qparams if each]
    if rounded:
        yield from (keys.WEIGHT_RANGES, keys.ROUNDING)
    # With a scale for each channel, the channels have nothing to gain from being alike.
    if len(weights) > 1 and any(qparams.granularity == "per-tensor" for _, qparams in rounded):
        yield EQUALIZE
    if rounded and (inputs or not repairable.prepared_at):
        yield keys.SMOOTH
    prefixes = tuple(f"{layer.module}." if layer.module else "" for layer, _ in rounded)
    if any(name.startswith(prefixes) for name in repairable.biases):
        yield keys.BIASES
    if any(not each.dynamic and "int" in each.dtype for each in inputs):
        yield keys.ACTIVATION_RANGES


def _separable_rows(batch: Batch) -> int:
    """The repairs cut a batch's dense tensors into rows, and nothing else."""
    given = [each for each in tree_leaves((batch.args, batch.kwargs)) if isinstance(each, Tensor)]
    return batch.samples if len(given) == len(batch.values) and all(map(is_dense, given)) else 1


def _divided(repairs: Repairs, indices: Sequence[int | None], rows: int) -> Repairs:
    """Keeps a quarter of the compared batches from the fit. `indices` are their places in its data."""
    first_kept = sorted(math.inf if each is None else each for each in indices)[3 * len(indices) // 4]
    if first_kept == math.inf:
        return repairs
    if first_kept:
        return replace(repairs, fitted_batches=int(first_kept))
    return replace(repairs, fitted_rows=3 * rows // 4) if rows > 1 else replace(repairs, limit=_ONE_INPUT)
