"""The boundaries between layers: the nodes whose values can be read without splitting a fused kernel."""

from __future__ import annotations

import operator
from collections import defaultdict

from torch import Tensor
from torch.fx import Node

from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.nodes import StaticQParams
from qdqlint.worker.backends.program import Program
from qdqlint.worker.flows.graphs import ops


def boundaries_of(program: Program, layer_map: LayerMap) -> list[Node]:
    """In order: each statically quantized activation, and each other result that leaves its layer."""

    def is_fused(node: Node, reader: Node) -> bool:
        if reader.op == "output" or nodes.is_auxiliary(reader):
            return StaticQParams.of(reader) is not None
        name = nodes.short_name(reader)
        return name in ops.CLAMPS or "batch_norm" in name or layer_map.of(reader) == layer_map.of(node)

    def is_boundary(node: Node) -> bool:
        if nodes.is_quantize(node):
            return StaticQParams.of(node) is not None and node.all_input_nodes[0].op == "call_function"
        is_result = nodes.computes(node.all_input_nodes[0] if node.target is operator.getitem else node)
        is_tensor = isinstance(node.meta.get("val"), Tensor)
        return is_result and is_tensor and not all(is_fused(node, reader) for reader in node.users)

    return [node for node in program.calls if node not in program.constants and is_boundary(node)]


def counterparts(boundaries: list[Node], earlier: Program, later: Program) -> dict[Node, Node]:
    """For boundaries of `earlier`, the last node that was made from each, and so has its value."""
    made_from: dict[nodes.Lineage, list[Node]] = defaultdict(list)
    for node in later.calls:
        for names in nodes.ancestries(node):
            made_from[names].append(node)
    last_of = {nodes.lineage(node): node for node in earlier.calls}
    pairs = {}
    for boundary in boundaries:
        names = nodes.lineage(boundary)
        # A pass that keeps a node's metadata does not add to its lineage.
        same = made_from.get(names) if last_of[names] is boundary else None
        derived = made_from.get((*names, boundary.name)) or same
        if alike := [node for node in derived or () if _is_alike(boundary, node)]:
            pairs[boundary] = alike[-1]
    return pairs


def _is_alike(boundary: Node, node: Node) -> bool:
    if nodes.is_quantize(boundary) or nodes.is_quantize(node) or nodes.is_dequantize(node):
        return nodes.is_quantize(boundary) and nodes.is_quantize(node) and StaticQParams.of(node) is not None
    if boundary.target is node.target is operator.getitem and boundary.args[1] != node.args[1]:
        return False
    want, got = boundary.meta["val"], node.meta.get("val")
    return isinstance(got, Tensor) and (want.dtype, want.dim()) == (got.dtype, got.dim())
