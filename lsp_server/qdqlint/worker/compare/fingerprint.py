"""Computes the fingerprint of the float model's output."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from qdqlint.report.fingerprint import Fingerprint
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.masks import masked_positions

_PROJECTIONS = 4
_MOST_VALUES = 4096


class FingerprintSums:
    """A `Fingerprint` under way. It is a sum, so neither the order of batches nor their rank matters."""

    def __init__(self) -> None:
        self._projections = [0.0] * _PROJECTIONS
        self._energy = 0.0

    def add(self, outputs: Iterable[Tensor]) -> None:
        for output in outputs:
            values = _sample(output)
            generator = torch.Generator().manual_seed(0)
            signs = torch.randint(2, (_PROJECTIONS, len(values)), generator=generator, device="cpu") * 2 - 1
            self._add((signs * values).sum(1).tolist(), values.square().sum().item())

    def merge(self, other: FingerprintSums) -> None:
        self._add(other._projections, other._energy)

    def _add(self, projections: list[float], energy: float) -> None:
        self._projections = [a + b for a, b in zip(self._projections, projections, strict=True)]
        self._energy += energy

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(tuple(self._projections), math.sqrt(self._energy))


def _sample(output: Tensor) -> Tensor:
    """Leaves masks out, since they are so large that no change of the other values would show."""
    step = output.numel() // _MOST_VALUES + 1
    while math.gcd(step, output.numel()) > 1:  # It would stay within some of the channels.
        step += 1
    values = in_float64(output.detach().flatten()[::step].cpu())
    masked = masked_positions(values)
    return values if masked is None else values.masked_fill(masked, 0)
