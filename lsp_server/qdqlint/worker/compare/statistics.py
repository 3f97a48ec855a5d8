"""Streaming, mergeable error statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qdqlint.report.figures import Error, sqnr_db
from qdqlint.worker.compare.tensors import MAX_MASK, masked_positions

_CHUNK = 1 << 18
"""Up to this many products are summed in float32, which is good to about 1e-6; the rest is float64."""


@dataclass
class ErrorSums:
    count: int = 0
    signal: float = 0.0
    noise: float = 0.0
    cross: float = 0.0
    """Σ x·(y − x), from which the cosine follows without cancellation."""

    def add(self, reference: Tensor, other: Tensor, may_hold_masks: bool = True) -> None:
        """Masked positions of `reference` are left out, since their energy would hide every error.

        What a weight computes is data however negative it is, so there only non-finite values are.
        """
        x, y = reference.detach(), other.detach()
        if x.dtype != torch.float64:
            x, y = x.float(), y.float()
        sums = _sums(x, y - x)
        # Less energy than one mask constant has rules a mask out, which spares most tensors the search.
        masked = (
            None if sums.signal < MAX_MASK**2 else masked_positions(x) if may_hold_masks else ~x.isfinite()
        )
        if masked is not None:
            x, y = x[~masked], y[~masked]
        if masked is not None or not (1e-20 < sums.signal < math.inf and math.isfinite(sums.noise)):
            sums = _sums(x.double(), y.double() - x.double())
        self.merge(sums)

    def merge(self, other: ErrorSums) -> None:
        self.count += other.count
        self.signal += other.signal
        self.noise += other.noise
        self.cross += other.cross

    def error(self) -> Error | None:
        if not self.count:
            return None
        decibels = sqnr_db(self.signal, self.noise)
        if not math.isfinite(self.noise):
            return Error(decibels)
        norms = math.sqrt(self.signal) * math.sqrt(max(self.signal + 2 * self.cross + self.noise, 0))
        return Error(
            decibels,
            mse=self.noise / self.count,
            normalized_l2=math.sqrt(self.noise / self.signal) if self.signal else None,
            cosine=max(-1.0, min(1.0, (self.signal + self.cross) / norms)) if norms else None,
        )


def in_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` flattened in the order in which `like` lies in memory, which spares a copy."""
    if not like.is_contiguous():
        tensor = tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True))
    return tensor.reshape(-1)


def energy(tensor: Tensor) -> float:
    flat = in_memory_order(tensor, tensor)
    return sum(torch.dot(chunk, chunk).item() for chunk in flat.split(_CHUNK))


def _sums(x: Tensor, error: Tensor) -> ErrorSums:
    sums = ErrorSums(x.numel())
    for a, e in zip(
        in_memory_order(x, x).split(_CHUNK), in_memory_order(error, x).split(_CHUNK), strict=True
    ):
        sums.merge(ErrorSums(0, torch.dot(a, a).item(), torch.dot(e, e).item(), torch.dot(a, e).item()))
    return sums
