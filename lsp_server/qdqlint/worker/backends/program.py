"""A graph as it was at one stage. ExecuTorch and torchao both go on to change theirs in place."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from qdqlint.report import Location
from qdqlint.worker.backends import nodes
from qdqlint.worker.flows.graphs import ops

Leaves = list[Any]
"""The flattened inputs or outputs of one call."""
OnResult = Callable[[Node, Any], Any]
"""Sees each result, and returns the one to go on with."""


class NodeError(Exception):
    """An op raised while `Program.run` evaluated it."""

    def __init__(self, node: Node, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.node = node


@dataclass(frozen=True, eq=False)
class Program:
    """A private copy of one stage's graph, with the values that it reads. It can run node by node."""

    graph: fx.Graph
    attributes: dict[Node, Any]
    """The values of parameters, buffers, constants and submodules."""
    buffers: dict[Node, str]
    """The attributes that a call changes, with their names in the model."""
    location: Location | None
    """The script's call that made this stage."""
    signature: ExportGraphSignature | None = None
    parts: dict[str, Any] = field(default_factory=dict)
    """What else it takes to make an `ExportedProgram` of it again."""

    @staticmethod
    def of_module(module: fx.GraphModule, location: Location | None = None) -> Program:
        graph = copied_graph(module.graph)
        named = (node for node in graph.nodes if node.op in ("get_attr", "call_module"))
        attributes = {node: attrgetter(node.target)(module) for node in named}
        written = (_storage_of(node) for node in graph.nodes if ops.is_in_place(node))
        buffers = {node: str(node.target) for node in written if node.op == "get_attr"}
        attributes.update((node, own_copy(attributes[node])) for node in buffers)
        return Program(graph, attributes, buffers, location)

    @staticmethod
    def of_export(program: ExportedProgram, location: Location | None = None) -> Program:
        plain = Program.of_module(program.graph_module)
        signature = copy.deepcopy(program.graph_signature)
        stored = {**program.state_dict, **program.constants}
        written = {_storage_of(node) for node in plain.graph.nodes if ops.is_in_place(node)}
        attributes, buffers = dict(plain.attributes), {}
        for node, spec in zip(plain.graph.find_nodes(op="placeholder"), signature.input_specs, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                continue
            attributes[node] = value = stored.get(spec.target or "")
            is_written = node in written or spec.target in signature.buffers_to_mutate.values()
            if is_written and isinstance(value, Tensor):
                buffers[node], attributes[node] = str(spec.target), own_copy(value)
        parts = {
            "state_dict": dict(program.state_dict),
            "constants": dict(program.constants),
            "range_constraints": dict(program.range_constraints),
            "module_call_graph": program.module_call_graph,
            "verifiers": program.verifiers,
        }
        return Program(plain.graph, attributes, buffers, location, signature, parts)

    def with_own_weights(self) -> Program:
        """Out of reach of a later pass that changes a weight in place."""
        attributes = {node: own_copy(value) for node, value in self.attributes.items()}
        return dataclasses.replace(self, attributes=attributes)

    @cached_property
    def calls(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    @cached_property
    def inputs(self) -> list[Node]:
        return [node for node in self.graph.find_nodes(op="placeholder") if node not in self.attributes]

    @cached_property
    def results(self) -> list[Any]:
        """With the new values of buffers and inputs."""
        return list(pytree.tree_leaves(self.graph.output_node().args[0]))

    @cached_property
    def outputs(self) -> list[Any]:
        if not self.signature:
            return self.results
        specs = zip(self.results, self.signature.output_specs, strict=False)
        return [result for result, spec in specs if spec.kind == OutputKind.USER_OUTPUT]

    @cached_property
    def constants(self) -> set[Node]:
        found = self.attributes.keys() - self.buffers.keys()
        for node in self.calls:
            if found.issuperset(node.all_input_nodes):
                found.add(node)
        return found

    @cached_property
    def delegates(self) -> dict[Node, Any]:
        """The `LoweredBackendModule` of each call of a partition."""
        calls = (node for node in self.calls if nodes.operator_name(node) == "executorch_call_delegate")
        return {node: self.attributes[node.all_input_nodes[0]] for node in calls}

    @property
    def state(self) -> dict[str, Tensor]:
        return {name: self.attributes[node] for node, name in self.buffers.items()}

    def run(
        self,
        batches: Sequence[Leaves],
        state: Mapping[str, Tensor],
        on_result: OnResult = lambda node, value: value,
        partitions: Mapping[Node, Callable[[Leaves], Leaves]] | None = None,
    ) -> Iterator[Leaves]:
        """One call after another, from `state`. `partitions` stand in for the delegates."""
        current = {}
        for name, own in self.state.items():
            given = state.get(name, own)
            current[name] = (given if (given.shape, given.dtype) == (own.shape, own.dtype) else own).clone()
        last_readers = {read: node for node in self.graph.nodes for read in node.all_input_nodes}
        for batch in batches:
            values = self.attributes | {node: current[name] for node, name in self.buffers.items()}
            values.update(zip(self.inputs, pytree.tree_map_only(Tensor, Tensor.clone, batch), strict=True))
            for node in self.graph.nodes:
                # A module that nothing reads holds the guards on the inputs' shapes.
                if node.op == "call_function" or (node.op == "call_module" and node.users):
                    values[node] = on_result(node, self._evaluate(node, values, partitions or {}))
                    for read in node.all_input_nodes:
                        if last_readers[read] is node:
                            del values[read]
            for result, spec in zip(self.results, self.signature.output_specs if self.signature else ()):  # noqa: B905
                if spec.kind == OutputKind.BUFFER_MUTATION:
                    current[str(spec.target)] = values[result].clone()
            outputs = [values[each] if isinstance(each, Node) else each for each in self.outputs]
            yield pytree.tree_map_only(Tensor, Tensor.clone, outputs)

    def _evaluate(
        self, node: Node, values: Mapping[Node, Any], partitions: Mapping[Node, Callable[[Leaves], Leaves]]
    ) -> Any:
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        if node in partitions:
            return partitions[node](list(args[1:]))
        try:
            return self.attributes.get(node, node.target)(*args, **kwargs)
        except Exception as error:
            raise NodeError(node, error) from error


def own_copy(value: Any) -> Any:
    """Only a tensor is copied."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def copied_graph(graph: fx.Graph) -> fx.Graph:
    duplicate = copy.deepcopy(graph)
    for node, original in zip(duplicate.nodes, graph.nodes, strict=True):
        node.name = original.name  # A copy renames what looks like a builtin, and signatures go by name.
    return duplicate


def _storage_of(node: Node) -> Node:
    while ops.may_alias_its_input(node):
        node = node.all_input_nodes[0]
    return node
