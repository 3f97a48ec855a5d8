"""Finds a model input that calibration saw on another scale than the quantized model does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from qdqlint.report.calibration import Mismatch, Spread
from qdqlint.worker.analysis.random_inputs import is_noise
from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.masks import masked_positions
from qdqlint.worker.compare.model_pair import ModelPair, PassHook
from qdqlint.worker.compare.nesting import named_tensors
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.tensors import Batch, as_called, float_outputs, is_dense
from qdqlint.worker.compare.trace import float_pass

_DESCRIBED_BATCHES = 8
_RUN_BATCHES = 4
_SCALED = 1.7
"""The least ratio of two standard deviations that counts."""
_SHIFTED = 0.7
"""The least distance of two means that counts, in the smaller standard deviation."""
_STANDARD_ERRORS = 6.0
_FEW_SAMPLES = 6
"""Under this many in all, chance cannot be estimated, and a difference must be three times as large."""


def find_mismatch(captured: CapturedConversion, batches: Sequence[Batch]) -> Mismatch | None:
    """Runs the models only once an input differs by more than its samples do among themselves."""
    store = captured.calibration
    new = [index for index, batch in enumerate(batches) if content_key(batch) not in store.keys]
    if not new or not len(store):
        return None
    chosen = range(0, len(store), math.ceil(len(store) / _DESCRIBED_BATCHES))
    # Scripts time, trace and export a model on random numbers, which says nothing about its use.
    if not is_noise([store[0]]):
        new = [index for index in new if not is_noise([batches[index]])]
    new = [index for index in new if _samples_by_input([batches[index]])]
    calibrated = _samples_by_input(store[index] for index in chosen)
    used = _samples_by_input(batches[index] for index in new[:_DESCRIBED_BATCHES])
    for (name, position), samples in used.items():
        if (before := calibrated.get((name, position))) is not None and _differ(before, samples):
            then = _output_sqnr_db(captured.models, (store[index] for index in chosen))
            now = _output_sqnr_db(captured.models, (batches[index] for index in new))
            if then is not None and now is not None:
                return Mismatch(name, position, _spread(before), _spread(samples), then, now)
    return None


def _inputs(batch: Batch) -> Iterator[tuple[str, int | None, Tensor]]:
    """Each tensor with its name, and with its position if it is an argument by itself."""
    for position, value in enumerate(batch.args):
        for name, tensor in named_tensors(value, f"input[{position}]" if len(batch.args) > 1 else "input"):
            yield name, position if tensor is value else None, tensor
    for name, tensor in named_tensors(batch.kwargs, "input"):
        yield name, None, tensor


def _samples_by_input(batches: Iterable[Batch]) -> dict[tuple[str, int | None], Tensor]:
    """A row for each sample that varies: its mean, its standard deviation, and its two extremes."""
    rows = defaultdict(list)
    for batch in batches:
        for name, position, tensor in _inputs(batch):
            is_data = tensor.is_floating_point() and is_dense(tensor) and tensor.numel() > 1
            if is_data and masked_positions(tensor) is None:
                values = tensor.detach().float().reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
                values = values if values.shape[1] > 1 else values.T
                found = torch.stack([values.mean(1), values.std(1), *values.aminmax(dim=1)], 1).cpu()
                if len(varying := found[found[:, 3] > found[:, 2]]):
                    rows[name, position].append(in_float64(varying))
    return {key: torch.cat(found) for key, found in rows.items()}


def _spread(samples: Tensor) -> Spread:
    means, stds, lows, highs = samples.T
    variance = stds.square().mean() + means.var(correction=0)
    return Spread(means.mean().item(), variance.sqrt().item(), lows.min().item(), highs.max().item())


def _differ(first: Tensor, second: Tensor) -> bool:
    a, b = _spread(first), _spread(second)
    if not min(a.std, b.std) > 0:
        return False
    scaled = abs(math.log(a.std / b.std)) / math.log(_SCALED)
    shifted = abs(a.mean - b.mean) / min(a.std, b.std) / _SHIFTED
    if len(first) + len(second) < _FEW_SAMPLES:
        return max(scaled, shifted) >= 3
    return _is_clear(scaled, first[:, 1].log(), second[:, 1].log()) or _is_clear(
        shifted, first[:, 0], second[:, 0]
    )


def _is_clear(effect: float, first: Tensor, second: Tensor) -> bool:
    """Student's t-test, on one figure of each sample. Twice the least `effect` needs half the evidence."""
    squares = sum((each - each.mean()).square().sum().item() for each in (first, second))
    variance = squares / (len(first) + len(second) - 2) * (1 / len(first) + 1 / len(second))
    distance = abs((first.mean() - second.mean()).item())
    return effect >= 1 and distance * min(effect, 2) > _STANDARD_ERRORS * math.sqrt(variance)


def _output_sqnr_db(models: ModelPair, batches: Iterable[Batch]) -> float | None:
    sums = OutputSums(detailed=False)
    for seed, batch in enumerate(islice(batches, _RUN_BATCHES)):
        reference = float_pass(models, batch, seed, PassHook(), gradients=False)
        with torch.no_grad(), as_called(seed, batch):
            sums.add(reference, float_outputs(models.run_quantized(batch, lambda *_: None)))
    error = sums.total.error()
    return error.sqnr_db if error else None
