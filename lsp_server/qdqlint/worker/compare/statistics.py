"""Streaming, mergeable error statistics."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qdqlint.report.figures import Error, sqnr_db
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.masks import MAX_MASK, finding_masks
from qdqlint.worker.compare.transfers import Computation, TransferQueue

_CHUNK = 1 << 18
"""Up to this many products are summed in float32, which is good to about 1e-6; the rest is float64."""
_BLOCK = 1 << 21
"""A larger tensor is compared in blocks of rows, which bounds the temporaries."""


@dataclass
class ErrorSums:
    """The energies of a reference x and of its error y − x, from which SQNR, MSE and cosine follow."""

    count: int = 0
    signal: float = 0.0
    noise: float = 0.0
    cross: float = 0.0
    """Σ x·(y − x), from which the cosine follows without cancellation."""

    def add(
        self,
        reference: Tensor,
        other: Tensor,
        may_hold_masks: bool = True,
        transfers: TransferQueue | None = None,
    ) -> None:
        """Masked positions of `reference` are left out, since their energy would hide every error.

        Without `may_hold_masks`, as for what a weight computes, only non-finite values are left out.
        """
        pending = transfers or TransferQueue()
        for x, y in _blocks(reference.detach(), other.detach(), whole=may_hold_masks):
            x = x if x.dtype == torch.float64 else x.float()
            pending.start(self._adding(x, y.to(x.dtype) - x, may_hold_masks), holds=x.numel())
        if not transfers:
            pending.finish()

    def _adding(self, x: Tensor, error: Tensor, may_hold_masks: bool) -> Computation[None]:
        sums = yield from _summing(x, error)
        masked = None
        # Less energy than one mask constant has rules a mask out, which spares most tensors the search.
        if may_hold_masks and not sums.signal < MAX_MASK**2:
            masked = yield from finding_masks(x)
        elif not math.isfinite(sums.signal):
            masked = ~x.isfinite()
        if masked is not None:
            x, error = x.masked_fill(masked, 0), error.masked_fill(masked, 0)
            sums = yield from _summing(x, error)
        if not (1e-20 < sums.signal < math.inf and math.isfinite(sums.noise)):
            sums = yield from _summing(in_float64(x), in_float64(error))
        if masked is not None:
            (left_out,) = yield (masked.sum(),)
            sums.count -= int(left_out)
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


def sampled(flat: Tensor, step: int) -> Tensor:
    """About one value in `step`."""
    while math.gcd(step, len(flat)) > 1:  # With a common factor, the sample would keep to a few channels.
        step += 1
    return flat[::step]


def energy_parts(tensor: Tensor) -> Tensor:
    """Partial sums of squares, on the tensor's device. `total` adds them up."""
    flat = in_memory_order(tensor, tensor)
    return _dots(flat, flat)


def total(parts: Tensor) -> float:
    return sum(parts.tolist(), 0.0)


def energy(tensor: Tensor) -> float:
    return total(energy_parts(tensor))


def _dots(a: Tensor, b: Tensor) -> Tensor:
    if len(a) <= _CHUNK or not a.is_cpu:  # An accelerator sums as a tree, which loses next to nothing.
        return torch.dot(a, b)[None]
    return torch.stack(list(map(torch.dot, a.split(_CHUNK), b.split(_CHUNK))))


def _summing(x: Tensor, error: Tensor) -> Computation[ErrorSums]:
    a, e = in_memory_order(x, x), in_memory_order(error, x)
    signal, noise, cross = yield _dots(a, a), _dots(e, e), _dots(a, e)
    return ErrorSums(len(a), total(signal), total(noise), total(cross))


def _blocks(x: Tensor, y: Tensor, whole: bool) -> Iterator[tuple[Tensor, Tensor]]:
    if whole or x.numel() <= _BLOCK:
        yield x, y
    elif len(x) == 1:
        yield from _blocks(x[0], y[0], whole)
    else:
        rows = max(1, _BLOCK * len(x) // x.numel())
        for parts in zip(x.split(rows), y.split(rows), strict=True):
            yield from _blocks(*parts, whole)
