"""Error-compensating rounding."""

from __future__ import annotations

import torch
from torch import Tensor

from qdqlint.repairs.layer_fit import LayerFit

_DAMPING = 0.05
_BLOCK = 128


def round_weights(layer: LayerFit) -> None:
    """Rounds column by column, and lets the later columns make up for each error (Frantar et al. 2022).

    It starts from the weight that best gives the float model's output from the quantized model's input.
    """
    moments, grid, weight = layer.moments, layer.grid, layer.by_group(layer.weight)
    energies = moments.xx.diagonal(dim1=1, dim2=2)
    damping = (_DAMPING * energies.mean(1, keepdim=True)).clamp(min=1e-12)
    order = energies.sum(0).argsort(descending=True)
    hessian = (moments.xx + torch.diag_embed(damping.expand_as(energies)))[:, order][:, :, order]
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    target = weight[..., order] + (moments.yx - weight @ moments.xx)[..., order] @ inverse
    group_of_column = order // (len(order) // grid.scale.shape[1])
    scale, zero_point = (layer.by_group(each)[..., group_of_column] for each in (grid.scale, grid.zero_point))
    bounds = grid.quant_min - zero_point, grid.quant_max - zero_point
    rounded = _compensated(target, torch.linalg.cholesky(inverse, upper=True), scale, *bounds)
    layer.weight = rounded[..., order.argsort()].flatten(0, 1)


def _compensated(weight: Tensor, factor: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`factor` is the upper Cholesky factor of the inverse Hessian."""
    weight, scale, low, high = (each.mT.contiguous() for each in (weight, scale, low, high))
    factor = factor / factor.diagonal(dim1=1, dim2=2)[..., None]
    for start in range(0, weight.shape[1], _BLOCK):
        end = min(start + _BLOCK, weight.shape[1])
        errors = weight[:, start:end].clone()
        for column in range(start, end):
            step, at = scale[:, column], column - start
            weight[:, column] = (errors[:, at] / step).round_().clamp_(low[:, column], high[:, column]) * step
            errors[:, at] -= weight[:, column]
            errors[:, at + 1 :].baddbmm_(
                factor[:, column, column + 1 : end, None], errors[:, at, None], alpha=-1
            )
        weight[:, end:].baddbmm_(factor[:, start:end, end:].mT, errors, alpha=-1)
    return weight.mT
