"""Tells inputs that are random noise from real data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.tensors import Batch

_JUDGED = 4
_FEWEST = 32
_MOST = 8192
_KOLMOGOROV = 2.2
"""The critical value of the Kolmogorov-Smirnov test that noise exceeds once in 10,000 times."""


def are_noise(batches: Sequence[Batch]) -> bool:
    """Judges by the first few."""
    used = list(islice(batches, _JUDGED))
    return bool(used) and is_noise(used) and not any(map(repeats_tokens, used))


def is_noise(batches: Sequence[Batch]) -> bool:
    """Whether every input that carries data is independent draws from a normal or a uniform distribution."""
    inputs = zip(*(batch.values for batch in batches), strict=False)
    streams = [torch.cat([_middle(tensor) for tensor in tensors])[:_MOST] for tensors in inputs]
    data = [values for values in streams if len(values) >= _FEWEST and len(values.unique()) > 2]
    return bool(data) and all(_is_uncorrelated(values) and _is_normal_or_uniform(values) for values in data)


def repeats_tokens(batch: Batch) -> bool:
    """Whether whole numbers recur far more often than random draws from their range would, as words do."""
    for tensor in batch.values:
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
            count, span = tensor.numel(), int(tensor.max()) - int(tensor.min()) + 1
            if count - len(tensor.unique()) > 3 + 3 * count**2 / (2 * span):
                return True
    return False


def _middle(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    start = max(0, (len(flat) - _MOST // 2) // 2)
    return in_float64(flat[start : start + _MOST // 2].cpu())


def _is_uncorrelated(values: Tensor) -> bool:
    centered = values - values.mean()
    neighbours = torch.dot(centered[1:], centered[:-1]) / torch.dot(centered, centered)
    return abs(neighbours.item()) * math.sqrt(len(values)) < 4.5


def _is_normal_or_uniform(values: Tensor) -> bool:
    ordered = values.sort().values
    ranks = (torch.arange(len(ordered), dtype=ordered.dtype, device=ordered.device) + 0.5) / len(ordered)
    normal = torch.special.ndtr((ordered - ordered.mean()) / ordered.std())
    uniform = (ordered - ordered[0]) / (ordered[-1] - ordered[0])
    # Whole numbers leave steps in the distribution.
    slack = 1 / len(ordered.unique()) + _KOLMOGOROV / math.sqrt(len(ordered))
    return any((shape - ranks).abs().max().item() < slack for shape in (normal, uniform))
