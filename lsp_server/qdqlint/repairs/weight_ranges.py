"""Range tuning for weights."""

from __future__ import annotations

import torch

from qdqlint.repairs.layer_fit import LayerFit

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4)


def tune_weight_range(layer: LayerFit) -> None:
    """Shrinks each scale as far as that lowers the error at the layer's output."""
    grid, weight = layer.grid, layer.weight
    energies = layer.moments.xx.diagonal(dim1=1, dim2=2)[:, None]

    def errors(shrink: float) -> torch.Tensor:
        squares = grid.with_scale(grid.scale * shrink).nearest(weight).sub_(weight).square_()
        by_scale = layer.by_group(squares).mul_(energies).view(*grid.scale.shape, -1).sum(2)
        return by_scale.sum().expand_as(by_scale) if grid.is_per_tensor else by_scale

    best = torch.stack(list(map(errors, _SHRINKS))).argmin(0)
    layer.grid = grid.with_scale(grid.scale * weight.new_tensor(_SHRINKS)[best])
