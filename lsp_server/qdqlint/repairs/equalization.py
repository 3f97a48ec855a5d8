"""Cross-layer equalization (Nagel et al. 2019)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.repairs.batches import as_calls
from qdqlint.repairs.channel_groups import ChannelGroup, channel_groups
from qdqlint.repairs.graph_layers import GraphLayer, attribute_at, replace_attribute
from qdqlint.repairs.observers import observers_of, recalibrate

_SWEEPS = 8
_MOST_RESCALING = 16.0


def equalize(prepared: nn.Module, batches: Iterable[Any]) -> None:
    """Evens out the channels of weights that have one scale, and keeps the float function.

    A channel is divided in the layers that write it, and multiplied in those that read it. The factors come
    from the weights alone. The batches only give shapes, and calibrate what has changed.
    """
    calls = as_calls(batches)
    groups = [each for each in channel_groups(prepared, calls[0]) if any(map(_has_one_scale, each.layers))]
    layers = {layer.node: layer for group in groups for layer in group.layers}.values()
    names = [name for layer in layers for name in (layer.weight_name, layer.bias_name) if name]
    tensors = {name: attribute_at(prepared, name).detach().float().contiguous().clone() for name in names}
    totals: list[Tensor | float] = [1.0] * len(groups)
    for _ in range(_SWEEPS):
        for index, group in enumerate(groups):
            total = (totals[index] * _even_factors(group, tensors)).clamp(
                1 / _MOST_RESCALING, _MOST_RESCALING
            )
            _rescale_channels(group, tensors, total / totals[index])
            totals[index] = total
    for name, values in tensors.items():
        replace_attribute(prepared, name, values)
    changed = [node for group in groups for node in group.nodes]
    changed += [node for layer in layers for node in layer.node.all_input_nodes if node is not layer.input]
    # In the eager flow, a module's observer is its child.
    called = (attribute_at(prepared, node.target) for node in changed if node.op == "call_module")
    if groups:
        recalibrate(prepared, calls, {each for module in called for each in observers_of(module)})


def _has_one_scale(layer: GraphLayer) -> bool:
    scheme = getattr(layer.observer, "granularity", None) or getattr(layer.observer, "qscheme", None)
    return "pertensor" in str(scheme).lower().replace("_", "")


def _by_input_channel(layer: GraphLayer, weight: Tensor) -> Tensor:
    """[groups, rows of a group, channels of a group, kernel], as a view."""
    groups = layer.geometry.get("groups", 1)
    return weight.view(groups, len(weight) // groups, weight.shape[1], -1)


def _even_factors(group: ChannelGroup, tensors: dict[str, Tensor]) -> Tensor:
    def widest(ranges: Iterable[Tensor]) -> Tensor:
        return torch.stack([each / each.max().clamp(min=1e-30) for each in ranges]).amax(0).clamp(min=1e-6)

    written = widest(tensors[each.weight_name].flatten(1).abs().amax(1) for each in group.writers)
    read = widest(
        _by_input_channel(each, tensors[each.weight_name]).abs().amax((1, 3)).flatten()
        for each in group.readers
    )
    factors = (written / read).sqrt()
    return factors / factors.median()


def _rescale_channels(group: ChannelGroup, tensors: dict[str, Tensor], factors: Tensor) -> None:
    for layer in group.writers:
        for name in filter(None, (layer.weight_name, layer.bias_name)):
            tensors[name].view(len(factors), -1).div_(factors[:, None])
    for layer in group.readers:
        weight = _by_input_channel(layer, tensors[layer.weight_name])
        weight.mul_(factors.view(len(weight), 1, -1, 1))
