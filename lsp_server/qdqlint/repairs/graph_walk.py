"""Runs a prepared model node by node, on many batches at once."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from torch import fx, nn
from torch.fx._pytree import tree_flatten_spec

from qdqlint.repairs.batches import Call, copy_of_call
from qdqlint.repairs.observers import is_observer


class _EagerTracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_torchs = type(module).__module__.startswith(("torch.nn.", "torch.ao."))
        return is_observer(module) or (is_torchs and type(module) is not nn.Sequential)


def graph_of(prepared: nn.Module) -> fx.Graph:
    """A model of the eager flow is traced."""
    if isinstance(prepared, fx.GraphModule):
        return prepared.graph
    try:
        return _EagerTracer().trace(prepared)
    except Exception as error:
        raise ValueError(f"repairs need a model that torch.fx can trace: {error}") from error


class GraphWalk:
    """Keeps, for each batch, the values that later nodes still need."""

    def __init__(self, prepared: nn.Module, graph: fx.Graph, calls: Iterable[Call]) -> None:
        self._interpreter = fx.Interpreter(prepared, graph=graph)
        inputs = graph.find_nodes(op="placeholder")
        self._batches = [
            dict(zip(inputs, _graph_inputs(prepared, copy_of_call(call)), strict=True)) for call in calls
        ]

    def values(self, node: fx.Node) -> list[Any]:
        return [batch[node] for batch in self._batches]

    def put(self, node: fx.Node, value: Any) -> None:
        for batch in self._batches:
            batch[node] = value

    def run(self, node: fx.Node) -> None:
        """Nodes must come in the graph's order."""
        if node.op == "placeholder":
            return
        if self._is_constant(node):
            self.put(node, self._result(node, self._batches[0]))
        else:
            for batch in self._batches:
                batch[node] = self._result(node, batch)
        for used in self._interpreter.user_to_last_uses.get(node, ()):
            for batch in self._batches:
                del batch[used]

    def _result(self, node: fx.Node, batch: dict[fx.Node, Any]) -> Any:
        self._interpreter.env = batch
        return self._interpreter.run_node(node)

    def _is_constant(self, node: fx.Node) -> bool:
        """So that all batches share one rounded weight."""
        is_observed = node.op == "call_module" and is_observer(self._interpreter.fetch_attr(str(node.target)))
        return is_observed and node.all_input_nodes[0].op == "get_attr"


def _graph_inputs(prepared: nn.Module, call: Call) -> list[Any]:
    bound = inspect.signature(prepared.forward).bind(*call[0], **call[1])
    bound.apply_defaults()
    values = list(bound.arguments.values())
    if (spec := getattr(prepared, "_in_spec", None)) is None:
        return values
    args, kwargs = spec.unflatten([None] * spec.num_leaves)
    keywords = dict(zip(kwargs, values[len(args) :], strict=True))
    return tree_flatten_spec((values[: len(args)], keywords), spec)
