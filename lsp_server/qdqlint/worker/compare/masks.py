"""Finds the positions of a tensor that hold no data, such as those that an attention mask has filled."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qdqlint.worker.compare.transfers import Computation, at_once

MAX_MASK = -9e3
_MASK_GAP = 20


def masked_positions(tensor: Tensor) -> Tensor | None:
    """Infinities, NaN, and a negative constant far below all other values."""
    return at_once(finding_masks(tensor))


def rules_out_masks(low: float, high: float) -> bool:
    return low > MAX_MASK and high < math.inf


def finding_masks(tensor: Tensor) -> Computation[Tensor | None]:
    tensor = tensor.detach()
    low, high = (bound.item() for bound in (yield torch.aminmax(tensor)))
    if rules_out_masks(low, high):
        return None
    masked = ~tensor.isfinite()
    finite = tensor.masked_fill(masked, 0)
    least, has_non_finite = yield finite.min(), masked.any()
    if (floor := least.item()) <= MAX_MASK:
        # Two masks may have been added, and either may have been added to the data.
        reach = -floor / _MASK_GAP
        constant = (finite <= floor + 2 * reach) | ((finite - floor / 2).abs() <= reach)
        largest_other, is_all_constant = yield finite.masked_fill(constant, 0).abs().max(), constant.all()
        if largest_other.item() < reach and (not is_all_constant or low == high):
            return masked | constant
    return masked if has_non_finite else None
