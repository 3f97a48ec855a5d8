"""Cuts a graph into fused groups of ops, and names each as the user would."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from qdqlint.report.layer import Obstacle
from qdqlint.worker.compare.model_pair import Site, Weight
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import SwitchableGraph


@dataclass(eq=False)
class OpGroup:
    """One call of a layer: an op, its `root`, with the ops that are fused into it. `Sites` adds its sites."""

    nodes: list[Node]
    weight_node: Node | None
    obstacle: Obstacle | None
    fqn: str = ""
    functional: bool = True
    layer: int = -1

    operands: list[Node] = field(default_factory=list)
    """Every node outside the group that it reads."""
    inputs: list[Node] = field(default_factory=list)
    """The operands that are activations."""
    parameters: list[Node] = field(default_factory=list)
    """The operands that are a quantized weight or bias."""
    input_sites: tuple[Site | None, ...] = ()
    output_site: Site | None = None
    weight: Weight | None = None

    @property
    def root(self) -> Node:
        return self.nodes[0]

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @property
    def op(self) -> str:
        return ops.name(self.root)

    @property
    def module(self) -> str:
        return next((path for path, _ in reversed(ops.module_stack(self.root))), "")

    @property
    def input_specs(self) -> list[Any]:
        specs = getattr(ops.annotation(self.root), "input_qspec_map", None) or {}
        return [spec for spec in specs.values() if spec is not None]

    @property
    def quantizes_its_output(self) -> bool:
        return getattr(ops.annotation(self.end), "output_qspec", None) is not None

    @property
    def is_quantized(self) -> bool:
        has_output = self.output_site is not None and self.quantizes_its_output
        return bool(self.parameters) or any(self.input_sites) or has_output


def main_call(calls: list[OpGroup]) -> OpGroup:
    """The call that a layer is described by."""
    return next((call for call in calls if call.is_quantized), calls[0])


def producer(graph: SwitchableGraph, node: Node) -> Node:
    """The op that computed the values of `node`, which others have only rounded or rearranged."""
    while node in graph.roundings or ops.is_reshape(node):
        node = node.all_input_nodes[0]
    return node


def find_groups(graph: SwitchableGraph, producers: set[Node]) -> list[OpGroup]:
    """`producers` are the ops that make a tensor which is quantized."""
    groups = []
    taken: set[Node] = set()
    changed_buffers: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or node in taken or node in graph.roundings:
            continue
        obstacle = _obstacle(graph, node, changed_buffers)
        weight = _weight_node(graph, node)
        is_arithmetic = ops.name(node) in ops.ARITHMETIC and ops.is_float_tensor(node)
        rearranges = ops.is_reshape(node) or ops.name(node) in ops.SELECTIONS
        computes = not rearranges and ops.is_float_tensor(node)
        group = OpGroup([node], weight, obstacle)
        wanted = weight or node in producers or is_arithmetic or (computes and group.input_specs)
        wanted = wanted or recurrent_weights(graph, node)
        if obstacle or (wanted and node not in graph.constants):
            if not obstacle and (weight or is_arithmetic) and ops.name(node) not in ops.JOINS:
                group.nodes += _fused_after(graph, node)
            taken.update(group.nodes)
            groups.append(group)
    _name(groups)
    return groups


def _obstacle(graph: SwitchableGraph, node: Node, changed_buffers: set[Node]) -> Obstacle | None:
    if node in graph.stateful:
        buffer = source_of(node)
        first = buffer not in changed_buffers and "num_batches_tracked" not in str(buffer.target)
        changed_buffers.add(buffer)
        return "stateful" if first else None
    found = ops.obstacle(node)
    # A `no_grad` block that only computes positions or masks hides nothing.
    activations = (each for each in node.all_input_nodes if each not in graph.constants)
    return None if found == "opaque" and not any(map(ops.is_float_tensor, activations)) else found


def _weight_node(graph: SwitchableGraph, node: Node) -> Node | None:
    position = ops.WEIGHT_POSITION.get(ops.name(node))
    if position is None or node.target is operator.getitem or position >= len(node.args):
        return None
    weight = node.args[position]
    return weight if isinstance(weight, Node) and weight in graph.constants else None


def recurrent_weights(graph: SwitchableGraph, node: Node) -> list[Node]:
    """The matrices of a recurrent op. Of several results, the first that is used stands for the op."""
    op = node.all_input_nodes[0] if node.target is operator.getitem else node
    if ops.name(op) not in ops.RECURRENT or op.op != "call_function":
        return []
    items = (each for each in op.users if each.target is operator.getitem and each.users)
    constants = (each for each in op.all_input_nodes if each in graph.attributes)
    return [x for x in constants if graph.constant(x).dim() == 2] if node is next(items, op) else []


def _fused_after(graph: SwitchableGraph, node: Node) -> list[Node]:
    fused = []
    while len(node.users) == 1:
        (node,) = node.users
        annotated = ops.name(node) in ops.FUSED_WHEN_ANNOTATED and ops.annotation(node) is not None
        if not (ops.name(node) in ops.CLAMPS or annotated) or not ops.is_float_tensor(node):
            break
        if not graph.constants.issuperset(node.all_input_nodes[1:]):
            break
        fused.append(node)
    return fused


def _name(groups: list[OpGroup]) -> None:
    def module_call(group: OpGroup) -> str:
        return str(next(reversed(group.root.meta.get("nn_module_stack", {})), ""))

    in_call = Counter(map(module_call, groups))
    weighted_in_call = Counter(module_call(group) for group in groups if group.weight_node)
    seen: Counter[tuple[str, str]] = Counter()
    for group in groups:
        stack, call = ops.module_stack(group.root), module_call(group)
        is_builtin = bool(stack) and stack[-1][1].startswith("torch.nn.") and "container" not in stack[-1][1]
        source = group.weight_node and source_of(group.weight_node)
        parameter = str(source.target) if source and source.op == "get_attr" else None
        owner = parameter and parameter.removesuffix(".weight")
        is_module = is_builtin and in_call[call] == 1
        if parameter:
            # A tied weight goes by the name of its first owner, so the running module's name comes first.
            is_own = is_builtin or parameter.rpartition(".")[0] == group.module
            is_module = is_own and weighted_in_call[call] == 1
        if is_module and group.module:
            group.fqn, group.functional = group.module, False
        elif owner:
            group.fqn = owner
        else:
            seen[call, group.op] += 1
            suffix = f"#{seen[call, group.op]}" * (seen[call, group.op] > 1)
            group.fqn = f"{group.module}.{group.op}{suffix}".lstrip(".")


def source_of(node: Node) -> Node:
    """The attribute or the input that `node` is made from, by way of each op's first operand."""
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node
