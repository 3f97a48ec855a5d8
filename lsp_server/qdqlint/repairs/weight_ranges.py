"""Range tuning for weights."""

from __future__ import annotations

import torch

from qdqlint.repairs.layer_fit import LayerFit

_FACTORS = (*(1 + step / 40 for step in (0, *range(-8, 0), *range(1, 5))), 0.75, 0.7, 0.6, 0.5, 0.4)
"""A scale may grow too, since a symmetric min-max grid clips the greatest value."""


def tune_weight_range(layer: LayerFit) -> None:
    """Gives each group of weights the scale with the least error at the layer's output."""
    grid, weight = layer.grid, layer.weight
    energies = layer.moments.xx.diagonal(dim1=1, dim2=2)[:, None]

    def errors(factor: float) -> torch.Tensor:
        squares = grid.with_scale(grid.scale * factor).nearest(weight).sub_(weight).square_()
        by_scale = layer.by_group(squares).mul_(energies).view(*grid.scale.shape, -1).sum(2)
        return by_scale.sum().expand_as(by_scale) if grid.is_per_tensor else by_scale

    best = torch.stack(list(map(errors, _FACTORS))).argmin(0)
    layer.grid = grid.with_scale(grid.scale * weight.new_tensor(_FACTORS)[best])
