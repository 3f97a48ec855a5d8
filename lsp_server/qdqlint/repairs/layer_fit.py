"""What the repairs of one layer work on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qdqlint.repairs.grid import Grid


@dataclass
class Moments:
    """Sums over a layer's positions. The first dimension is a convolution's groups, or 1.

    x is the layer's input in the quantized model, and y its output in the float model, without the bias.
    """

    count: int
    x: Tensor
    """[groups, columns]"""
    y: Tensor
    """[groups, rows of a group]"""
    xx: Tensor
    """[groups, columns, columns]"""
    yx: Tensor
    """[groups, rows of a group, columns]"""

    @staticmethod
    def of(x: Tensor, y: Tensor) -> Moments:
        """Both are [groups, positions, channels]."""
        return Moments(x.shape[1], x.sum(1), y.sum(1), x.mT @ x, y.mT @ x)

    def add(self, other: Moments) -> None:
        self.count += other.count
        for name in ("x", "y", "xx", "yx"):
            getattr(self, name).add_(getattr(other, name))


@dataclass
class LayerFit:
    """One layer, as a matrix in float32. A repair changes `weight`, `grid` or `bias`.

    In the end, the layer gets the values on `grid` that are nearest to `weight`.
    """

    weight: Tensor
    bias: Tensor | None
    grid: Grid
    moments: Moments

    def by_group(self, weight: Tensor) -> Tensor:
        return torch.unflatten(weight, 0, (len(self.moments.xx), -1))


LayerRepair = Callable[[LayerFit], None]


def correct_bias(layer: LayerFit) -> None:
    """Gives the layer's output the mean that it has in the float model (Nagel et al. 2019)."""
    if layer.bias is not None:
        rounded, moments = layer.by_group(layer.grid.nearest(layer.weight)), layer.moments
        missing = moments.y - torch.einsum("grc,gc->gr", rounded, moments.x)
        layer.bias = layer.bias + missing.flatten() / moments.count
