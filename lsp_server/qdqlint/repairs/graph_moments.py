"""Sums up what a layer of a graph is given, and what it should give."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.repairs.graph_layers import GraphLayer, attribute_at
from qdqlint.repairs.graph_walk import GraphWalk
from qdqlint.repairs.layer_fit import Moments

_CONVOLUTION_POSITIONS = 16384
_CENTERED_SHARE = 0.99
"""What is left keeps the energy of a constant input above its rounding error."""


def layer_moments(prepared: nn.Module, layer: GraphLayer, floats: GraphWalk, quantized: GraphWalk) -> Moments:
    """Of a large convolution's positions, a sample is enough."""
    weight, groups = attribute_at(prepared, layer.weight_name), layer.geometry.get("groups", 1)
    matrices = weight.float().reshape(groups, len(weight) // groups, -1).mT
    kernel, pairs = (
        weight.shape[2:],
        list(zip(floats.values(layer.input), quantized.values(layer.input), strict=True)),
    )
    most = max(_CONVOLUTION_POSITIONS, 8 * matrices.shape[1]) // len(pairs) + 1 if kernel else None

    def of_batch(index: int) -> Moments:
        windows = [input_windows(each, kernel, layer.geometry) for each in pairs[index]]
        places = windows[0].shape[: -len(kernel) - 1]
        order = torch.randperm(math.prod(places), generator=torch.Generator().manual_seed(index))
        drawn = torch.unravel_index(order[:most].sort().values, places)
        exact, x = (
            each[drawn].flatten(1).unflatten(1, (groups, -1)).transpose(0, 1).float() for each in windows
        )
        return Moments.of(x, exact @ matrices)

    moments = of_batch(0)
    for index in range(1, len(pairs)):
        moments.add(of_batch(index))
    return moments


def center_products(moments: Moments) -> None:
    """Where the bias will make up for the mean error, the weights need not spend their precision on it."""
    mean = _CENTERED_SHARE * moments.x[:, None] / moments.count
    moments.xx.baddbmm_(moments.x[..., None], mean, alpha=-1)
    moments.yx.baddbmm_(moments.y[..., None], mean, alpha=-1)


def input_windows(values: Tensor, kernel: Sequence[int], geometry: Mapping[str, Any]) -> Tensor:
    """What the weight multiplies, as [batch, *output positions, channels, *kernel]."""
    if values.ndim == len(kernel) + 1:
        values = values[None]
    if not kernel:
        return values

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
