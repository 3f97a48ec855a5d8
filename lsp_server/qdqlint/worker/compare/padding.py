"""Which positions of a batch are padding, and which parts of a tensor belong to them.

A mask here is samples × positions, and true at the real ones.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

IGNORED_LABEL = -100


def mask_among(inputs: Mapping[str, Tensor]) -> Tensor | None:
    """The mask that one of a model's inputs holds, by its name or else by its values."""
    for name, value in inputs.items():
        if name.endswith("attention_mask") and (mask := _from_attention_mask(value)) is not None:
            return mask
        if name.endswith("key_padding_mask") and value.dim() == 2:
            return value == 0
    masks = (_from_values(name, value, inputs) for name, value in inputs.items() if value.dim() == 2)
    return next((mask for mask in masks if mask is not None), None)


def mask_of_labels(labels: Tensor | None) -> Tensor | None:
    """Ignored labels all over a sequence, as in a masked language model's, stand at real tokens."""
    if labels is None or labels.dim() != 2 or labels.is_floating_point():
        return None
    return mask if _is_one_span_a_row(mask := labels != IGNORED_LABEL) else None


def real_part(tensor: Tensor, mask: Tensor) -> Tensor | None:
    """The real positions as samples of one position each. None for a tensor that has no such positions."""
    if (dims := _dims_of(tensor, mask)) is None:
        return None
    mask = mask.to(tensor.device)
    return tensor.movedim(dims, (0, 1))[mask].unsqueeze(max(dims)) if dims else tensor[mask.flatten()]


def without_padding(tensor: Tensor, mask: Tensor) -> Tensor:
    """With −inf at its padded positions, which every sum leaves out."""
    if (dims := _dims_of(tensor, mask)) is None:
        return tensor
    padded = ~mask.to(tensor.device)
    spread = padded.reshape(*(mask.shape if dims else [-1]), *[1] * (tensor.dim() - (len(dims) or 1)))
    return tensor.masked_fill(spread.movedim((0, 1), dims) if dims else spread, -torch.inf)


def _dims_of(tensor: Tensor, mask: Tensor) -> tuple[int, ...] | None:
    """Those of the samples and the positions, or none at all where both are flattened into the first."""
    if tensor.dim() == 2:
        return () if len(tensor) == mask.numel() else None
    # Batch first, with attention heads in between, or sequence first.
    layouts = [(0, 1), *[(0, 2)] * (tensor.dim() == 4), (1, 0)] if tensor.dim() > 2 else []
    return next((dims for dims in layouts if tuple(tensor.shape[dim] for dim in dims) == mask.shape), None)


def _from_attention_mask(value: Tensor) -> Tensor | None:
    """It may be expanded for the attention already, and then be one that is added to the scores."""
    if not 2 <= value.dim() <= 4 or not value.numel():
        return None
    is_additive = value.is_floating_point() and bool(value.min() < 0)
    mask = value > -1 if is_additive else value != 0
    if mask.dim() == 2:
        return mask if mask.any(1).all() and not _is_causal(mask) else None
    keys = mask.flatten(1, -2)
    return keys.diagonal(0, 1, 2) if keys.shape[1] == keys.shape[2] else keys.any(1)


def _from_values(name: str, value: Tensor, inputs: Mapping[str, Tensor]) -> Tensor | None:
    """Zeros and ones that set off the ends of sequences. Either may stand for the padding."""
    others = [each for each in inputs.values() if each is not value and each.shape[:2] == value.shape]
    if not others or "type" in name or not ((value == 0) | (value == 1)).all():
        return None
    for mask in (value != 0, value == 0):
        if mask.all() or not _is_one_span_a_row(mask) or _is_causal(mask):
            continue
        is_to_the_longest = "mask" in name and bool(mask.all(1).any())
        if is_to_the_longest or any(_is_filler(each[~mask.to(each.device)]) for each in others):
            return mask
    return None


def _is_filler(values: Tensor) -> bool:
    return values.numel() > 1 and bool((values == values.flatten()[0]).all())


def _is_one_span_a_row(mask: Tensor) -> bool:
    starts = mask[:, :1].sum(1) + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    return bool((starts == 1).all())


def _is_causal(mask: Tensor) -> bool:
    is_square = len(mask) == mask.shape[1] > 2
    return is_square and torch.equal(mask, torch.ones_like(mask).tril())
