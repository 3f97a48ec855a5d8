"""Error-compensating rounding."""

from __future__ import annotations

import torch
from torch import Tensor

from qdqlint.repairs.layer_fit import LayerFit

_DAMPING = 0.4
_COLUMNS_AT_ONCE = 32


def round_weights(layer: LayerFit) -> None:
    """Rounds column by column, and lets the later columns make up for each error (Frantar et al. 2022).

    It aims at the float model's output, so it also makes up for the errors of the layers before.
    A weight of zero stays zero, so a pruned layer keeps its pattern.
    """
    moments, grid, weight = layer.moments, layer.grid, layer.by_group(layer.weight)
    energies = moments.xx.diagonal(dim1=1, dim2=2)
    order = energies.sum(0).argsort(descending=True, stable=True)
    factor, damping = _damped_factor(moments.xx[:, order[:, None], order], moments.count)
    # With H = R Rᵀ, the error of a rounded matrix Q is |target - Q R|², up to a constant.
    wanted = moments.yx.mT[:, order] + damping[..., None] * weight.mT[:, order]
    target = torch.linalg.solve_triangular(factor, wanted, upper=True)
    group_of_column = order // (len(order) // grid.scale.shape[1])
    scale, zero_point = (
        layer.by_group(each).mT[:, group_of_column] for each in (grid.scale, grid.zero_point)
    )
    is_pruned = (weight == 0).mT[:, order]
    low, high = ((end - zero_point).masked_fill_(is_pruned, 0) for end in (grid.quant_min, grid.quant_max))
    rounded = _compensated(target, factor, scale, low, high)
    layer.weight = rounded[:, order.argsort()].mT.flatten(0, 1).contiguous()


def _damped_factor(hessian: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An upper triangle R, and the damping D, such that R Rᵀ = H + D.

    Damping holds a weight near its float value, and more so with few samples. It follows each
    column's own energy, since the mean of all columns can be that of one outlier.
    """
    energies = hessian.diagonal(dim1=1, dim2=2)
    typical = energies.median(1, keepdim=True).values + 1e-4 * energies.mean(1, keepdim=True)
    damping = _DAMPING * (energies + typical.where(typical > 0, 1.0)) * (energies.shape[1] / count) ** 0.5
    while True:
        factor, failures = torch.linalg.cholesky_ex((hessian + damping.diag_embed()).flip(1, 2))
        if not failures.any():
            return factor.flip(1, 2), damping
        if not damping.isfinite().all():
            raise ValueError("a layer's input is not finite on these batches")
        damping = 10 * damping


def _compensated(target: Tensor, factor: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """All but `factor` are [groups, columns, rows], so that a column lies together in memory."""
    diagonal = factor.diagonal(dim1=1, dim2=2)[..., None]
    rounded, feedback = (target / diagonal).contiguous(), (factor.mT / diagonal).contiguous()
    columns = list(zip(*(each.split(1, 1) for each in (rounded, scale, low, high)), strict=True))
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        rounded[:, block] -= feedback[:, block, :start] @ rounded[:, :start]
        for at, (column, step, least, most) in enumerate(columns[block], start):
            column -= feedback[:, at : at + 1, start:at] @ rounded[:, start:at]
            column.div_(step).round_().clamp_(least, most).mul_(step)
    return rounded
