"""Each layer's output error, by one run per layer. Plain torch: nothing here comes from qdqlint."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, fx

LayerKey = tuple[str, str, int]
"""The module in which an op runs, the op, and how many like it came before in that module."""

_PASSES_VALUES_ON = {
    *("relu", "relu6", "hardtanh", "max_pool2d", "dropout", "clone", "contiguous", "detach"),
    *("view", "reshape", "flatten", "transpose", "permute", "expand"),
    *("quantize_per_tensor", "dequantize_per_tensor"),
}


def _op(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].rstrip("_")


def _is_pair(node: fx.Node) -> bool:
    return "quantize_per_" in _op(node)


def _owner(quantize: fx.Node) -> fx.Node:
    """The op that made an activation, or the first that reads a weight or a model input."""
    node = quantize.args[0]
    while _op(node) in _PASSES_VALUES_ON:
        node = node.args[0]
    if node.op == "call_function":
        return node
    node = quantize
    while _op(node) in _PASSES_VALUES_ON or _is_pair(node):
        node = next(iter(node.users))
    return node


def pairs_by_layer(converted: fx.GraphModule) -> dict[LayerKey, set[fx.Node]]:
    owned = defaultdict(set)
    for node in converted.graph.nodes:
        if _op(node).startswith("quantize_per_"):
            owned[_owner(node)].update((node, *node.users))
    layers, seen = {}, Counter()
    for node in filter(owned.__contains__, converted.graph.nodes):
        *_, (module, _) = ("", None), *node.meta.get("nn_module_stack", {}).values()
        layers[module, _op(node), seen[module, _op(node)]] = owned[node]
        seen[module, _op(node)] += 1
    return layers


class _OnlyThesePairs(fx.Interpreter):
    def __init__(self, converted: fx.GraphModule, pairs: Collection[fx.Node]) -> None:
        super().__init__(converted)
        self._pairs = pairs

    def run_node(self, node: fx.Node) -> object:
        if _is_pair(node) and node not in self._pairs:
            return self.env[node.args[0]]
        return super().run_node(node)


@torch.no_grad()
def output_errors(converted: fx.GraphModule, batches: Sequence[tuple[Tensor, ...]]) -> dict[LayerKey, float]:
    """`converted` comes from `convert_pt2e(..., fold_quantize=False)`."""

    def run(pairs: Collection[fx.Node]) -> Tensor:
        return torch.cat([_OnlyThesePairs(converted, pairs).run(*batch) for batch in batches]).double()

    reference = run(())
    layers = pairs_by_layer(converted)
    return {key: (run(pairs) - reference).square().sum().item() for key, pairs in layers.items()}
