"""The statistics of what a module's layer reads."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from torch import Tensor

from qdqlint.repairs.batches import Call
from qdqlint.repairs.layer_fit import Moments
from qdqlint.repairs.module_tree import LayerCall, ModuleTree, TreeLayer

_MOST_DRIFT = 0.7
"""Inputs that differ by more than this part of their norm are not the same tokens, as after a router."""


@dataclass
class LayerInputs:
    layer: TreeLayer
    bias: Tensor | None
    moments: Moments
    """Their y is the input in the float model, so layers that read one tensor can share them."""
    tensors: list[tuple[Tensor, int]]
    """What a linear layer has read, each with its count of writes."""

    @staticmethod
    def of(pairs: list[tuple[LayerCall, LayerCall | None]], previous: LayerInputs | None) -> LayerInputs:
        """From the calls of one layer, each with the same call in the float model."""
        layer, bias = pairs[0][0].layer, pairs[0][0].bias
        read = [call.input for pair in pairs for call in pair if call]
        can_share = layer.weight.ndim == 2 and not any(each.is_inference() for each in read)
        tensors = [(each, each._version) for each in read] if can_share else []
        if tensors and previous and _identities(previous.tensors) == _identities(tensors):
            return LayerInputs(layer, bias, previous.moments, tensors)
        moments = _input_moments(*pairs[0])
        for pair in pairs[1:]:
            moments.add(_input_moments(*pair))
        return LayerInputs(layer, bias, moments, tensors)

    def moments_for(self, weight: Tensor) -> Moments:
        moments, by_group = self.moments, weight.unflatten(0, (len(self.moments.xx), -1))
        return replace(moments, y=(by_group @ moments.y[..., None])[..., 0], yx=by_group @ moments.yx)


def _identities(tensors: list[tuple[Tensor, int]]) -> list[tuple[int, int]]:
    return [(id(tensor), writes) for tensor, writes in tensors]


def _input_moments(call: LayerCall, in_float: LayerCall | None) -> Moments:
    x = call.columns()
    exact = in_float.columns() if in_float else x
    is_same = exact.shape == x.shape and exact.dist(x) <= _MOST_DRIFT * exact.norm()
    return Moments.of(x, exact if is_same else x)


def inputs_of_reused_layers(tree: ModuleTree, calls: list[Call]) -> list[LayerInputs]:
    """A layer that one pass calls twice feeds itself, so it is fitted to its inputs in the float model."""
    counts: Counter[TreeLayer] = Counter()
    tree.run(calls[0], lambda call: counts.update([call.layer]))
    found: dict[TreeLayer, LayerInputs] = {}

    def gather(call: LayerCall) -> None:
        if call.layer in found:
            found[call.layer].moments.add(_input_moments(call, None))
        elif counts[call.layer] > 1:
            found[call.layer] = LayerInputs(call.layer, call.bias, _input_moments(call, None), [])

    if max(counts.values(), default=0) > 1:
        for call in calls:
            tree.run(call, gather)
    return list(found.values())
