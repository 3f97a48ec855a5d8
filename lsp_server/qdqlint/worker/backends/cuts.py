"""The places between layers, at which a graph can be looked into without tearing a fused kernel apart."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.fx import Node

from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.deviation import Precision
from qdqlint.worker.backends.nodes import Grid
from qdqlint.worker.backends.program import Program
from qdqlint.worker.backends.sites import Sites
from qdqlint.worker.flows.graphs import ops


def cuts_of(program: Program, sites: Sites) -> list[Node]:
    """In order: each statically quantized activation, and each other result that leaves its layer."""

    def is_fused(node: Node, reader: Node) -> bool:
        if reader.op == "output" or nodes.is_plumbing(reader):
            return Grid.of(reader) is not None
        name = nodes.short_name(reader)
        return name in ops.CLAMPS or "batch_norm" in name or sites.of(reader) == sites.of(node)

    def is_cut(node: Node) -> bool:
        if nodes.is_quantize(node):
            return Grid.of(node) is not None and node.all_input_nodes[0].op == "call_function"
        is_result = nodes.computes(node.all_input_nodes[0] if node.target is operator.getitem else node)
        is_tensor = isinstance(node.meta.get("val"), Tensor)
        return is_result and is_tensor and not all(is_fused(node, reader) for reader in node.users)

    return [node for node in program.calls if node not in program.constants and is_cut(node)]


def real_value(node: Node, value: Any) -> Any:
    grid = Grid.of(node) if nodes.is_quantize(node) else None
    return grid.real(value) if grid else value


def precision_of(node: Any) -> Precision:
    """That of the nearest quantization before `node`, past ops that only rearrange values."""
    while isinstance(node, Node):
        if grid := Grid.of(node):
            return Precision(grid.scale)
        if any(_is_dynamic(each) for each in node.all_input_nodes):
            return Precision(dynamic=True)
        passes_on = nodes.short_name(node) in ops.RESHAPES | ops.SELECTIONS | ops.CLAMPS
        node = node.all_input_nodes[0] if passes_on else None
    return Precision()


def _is_dynamic(node: Node) -> bool:
    while nodes.short_name(node) in ops.RESHAPES:
        node = node.all_input_nodes[0]
    if not nodes.is_dequantize(node):
        return False
    scales = (each.all_input_nodes[0] for each in node.all_input_nodes if each.target is operator.getitem)
    return any(map(nodes.chooses_scales, scales))


def counterparts(cuts: list[Node], earlier: Program, later: Program) -> dict[Node, Node]:
    """For cuts of `earlier`, the last node that was made from each, and so has its value."""
    made_from: dict[nodes.Lineage, list[Node]] = defaultdict(list)
    for node in later.calls:
        for names in nodes.ancestries(node):
            made_from[names].append(node)
    last_of = {nodes.lineage(node): node for node in earlier.calls}
    pairs = {}
    for cut in cuts:
        names = nodes.lineage(cut)
        # A pass that keeps a node's metadata does not add to its lineage.
        heirs = made_from.get((*names, cut.name)) or (made_from.get(names) if last_of[names] is cut else None)
        if alike := [node for node in heirs or () if _is_alike(cut, node)]:
            pairs[cut] = alike[-1]
    return pairs


def _is_alike(cut: Node, node: Node) -> bool:
    if nodes.is_quantize(cut) or nodes.is_quantize(node) or nodes.is_dequantize(node):
        return nodes.is_quantize(cut) and nodes.is_quantize(node) and Grid.of(node) is not None
    if cut.target is operator.getitem and node.target is operator.getitem and cut.args[1] != node.args[1]:
        return False
    want, got = cut.meta["val"], node.meta.get("val")
    return isinstance(got, Tensor) and (want.dtype, want.dim()) == (got.dtype, got.dim())
