"""A layer's input as the matrix that its weight multiplies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def input_patches(
    values: Tensor, kernel: Sequence[int], geometry: Mapping[str, Any], most: int, seed: int
) -> Tensor:
    """[groups, positions, columns]. Of a convolution's positions, at most `most` are drawn, by `seed`."""
    if not kernel:
        return values.reshape(1, -1, values.shape[-1]).float()
    windows = _windows(values if values.ndim == len(kernel) + 2 else values[None], kernel, geometry)
    places = windows.shape[: len(kernel) + 1]
    drawn = torch.randperm(math.prod(places), generator=torch.Generator().manual_seed(seed))[:most]
    patches = windows[torch.unravel_index(drawn.sort().values.to(values.device), places)]
    return patches.reshape(len(drawn), geometry["groups"], -1).transpose(0, 1).float()


def _windows(values: Tensor, kernel: Sequence[int], geometry: Mapping[str, Any]) -> Tensor:
    """[batch, *output positions, channels, *kernel], as a view."""

    def per_axis(name: str) -> list[int]:
        return [int(each) for each in torch.tensor(geometry[name]).expand(len(kernel))]

    spans = [(size - 1) * step + 1 for size, step in zip(kernel, per_axis("dilation"), strict=True)]
    if isinstance(geometry["padding"], str):
        totals = [span - 1 if geometry["padding"] == "same" else 0 for span in spans]
    else:
        totals = [2 * each for each in per_axis("padding")]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    values = nn.functional.pad(
        values, sides, geometry.get("padding_mode", "zeros").replace("zeros", "constant")
    )
    for axis, (span, stride, step) in enumerate(
        zip(spans, per_axis("stride"), per_axis("dilation"), strict=True)
    ):
        values = values.unfold(2 + axis, span, stride)[..., ::step]
    return values.movedim(1, len(kernel) + 1)
