"""Takes the quantized side of the comparison from the converted model itself, with its real kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_arg

from qdqlint.report import Layer
from qdqlint.worker.compare.model_pair import Call, PassHook
from qdqlint.worker.compare.tensors import Batch, as_float, float_tensors
from qdqlint.worker.flows.fx.graph import TracedGraph
from qdqlint.worker.flows.fx.recurrent import RecurrentLayer
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import placeholder_values
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.graphs.pair import Candidates, GraphPair
from qdqlint.worker.flows.graphs.sites import Sites

_QUANTIZED_DTYPES = {"uint8": torch.quint8, "int8": torch.qint8}


class KernelPair(GraphPair):
    """The model pair of a traced graph, whose quantized side is the replica."""

    def __init__(
        self,
        sites: Sites,
        layers: Sequence[Layer],
        candidates: Candidates,
        recurrent: Mapping[int, RecurrentLayer],
    ) -> None:
        super().__init__(sites, layers, candidates)
        assert isinstance(sites.graph, TracedGraph)
        self._replica, self._sources = sites.graph.replica, sites.graph.sources
        self._model = self._replica.model
        self._layer_at: dict[Node, int] = {}
        self._kernels: dict[OpGroup, Node] = {}
        self._lookups: dict[OpGroup, nn.Module] = {}
        self._recurrent: dict[Node, RecurrentLayer] = {}
        for group in self._ends.values():
            self._add_group(group)
        self.weights = [*self.weights, *(each.weight for each in recurrent.values())]
        for group in (each for each in self.groups if each.layer in recurrent and each.obstacle):
            self._add_recurrent(group, recurrent[group.layer])

    def _converted(self, node: Node) -> Node | None:
        return self._replica.nodes.get(self._sources[node].name)

    def _add_group(self, group: OpGroup) -> None:
        if not (node := next(filter(None, map(self._converted, reversed(group.nodes))), None)):
            return
        self._layer_at[_after_rounding(node) if group.quantizes_its_output else node] = group.layer
        if len(group.inputs) == 1 and self._is_a_kernel(group, node):
            self._kernels[group] = node
        elif group.weight and group.op == "embedding" and node.op == "call_module":
            self._lookups[group] = self._model.get_submodule(str(node.target))

    def _add_recurrent(self, group: OpGroup, layer: RecurrentLayer) -> None:
        self._recurrent[group.root], group.weight = layer, layer.weight
        if node := self._converted(group.root):
            self._layer_at[node] = group.layer
        for operand in group.inputs:  # The kernel rounds it itself.
            if (site := self._sites.noisy.get(operand)) and site.qparams.dynamic:
                del self._sites.noisy[operand]

    def _evaluate_in_float(self, node: Node, values: dict[Node, Any], hook: PassHook) -> Any:
        result = super()._evaluate_in_float(node, values, hook)
        if not (layer := self._recurrent.get(node)):
            return result
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        return layer.hooked(hook, Batch(args, dict(kwargs)), result)

    def _is_a_kernel(self, group: OpGroup, node: Node) -> bool:
        if not all(each.op == "get_attr" for each in node.all_input_nodes[1:]):
            return False
        if not group.weight:
            is_one_op = len(group.nodes) == 1 and not (group.weight_node or group.obstacle)
            return is_one_op and self._home_of(node).startswith("torch") and self._gets_integers(group, node)
        if node.op != "call_module":
            return str(node.target).startswith("quantized.")
        return ".quantized." in self._home_of(node) and ".reference." not in self._home_of(node)

    def _home_of(self, node: Node) -> str:
        """The Python module that defines a node's op. A tensor's method has none."""
        op = type(self._model.get_submodule(str(node.target))) if node.op == "call_module" else node.target
        return getattr(op, "__module__", None) or ""

    def _gets_integers(self, group: OpGroup, node: Node) -> bool:
        """Lowering leaves a `dequantize` ahead of each op that it has no kernel for."""
        site, source = group.input_sites[0], next(iter(node.all_input_nodes), None)
        if not (self._replica.is_lowered and site and site.qparams.scale is not None and source):
            return False
        return source.target != "dequantize" and node.target is not torch.quantize_per_tensor

    def _call(self, group: OpGroup, operands: dict[Node, Any], output: Tensor) -> Call:
        call = super()._call(group, operands, output)
        site = call.input_sites[0] if group in self._kernels else None
        if site is None:
            return call

        def alone() -> Tensor:
            x, qparams = call.inputs[0], site.qparams
            if qparams.scale is not None and qparams.zero_point is not None:
                dtype = _QUANTIZED_DTYPES[qparams.dtype]
                x = torch.quantize_per_tensor(x, qparams.scale, qparams.zero_point, dtype)
            return as_float(self._run_kernel(self._kernels[group], x))

        return dataclasses.replace(call, alone=alone)

    def _rerun_stored(
        self, group: OpGroup, operands: dict[Node, Any], inputs: Sequence[Tensor] | None
    ) -> Tensor:
        """The kernel of a bag is more than the float op with another weight: it ignores `mode`."""
        if group not in self._lookups:
            return super()._rerun_stored(group, operands, inputs)

        def value(node: Node) -> Any:
            return operands[node] if node in operands else self._graph.constant(node)

        args: Any = map_arg(group.root.args[1:], value)
        kwargs: Any = map_arg(group.root.kwargs, value)
        return as_float(self._lookups[group](*args, **kwargs))

    def _run_kernel(self, node: Node, x: Tensor) -> Any:
        def value(operand: Node) -> Any:
            return x if operand is node.all_input_nodes[0] else attrgetter(str(operand.target))(self._model)

        kernel: Any = self._model.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        return kernel(*map_arg(node.args, value), **map_arg(node.kwargs, value))

    def run_quantized(
        self, batch: Batch, record: Callable[[int, Tensor], None], comparable_only: bool = True
    ) -> Any:
        inputs = placeholder_values(self._model.graph.nodes, batch.beside(self._graph.tensors()).cloned())
        for index, (node, value) in enumerate(inputs.items()):
            if index in self._replica.quantized_inputs and value.is_floating_point():
                inputs[node] = torch.quantize_per_tensor_dynamic(value, torch.quint8, False)
        return _Recorder(self._model, self._layer_at, record).run(initial_env=inputs)


def _after_rounding(node: Node) -> Node:
    """The end of the quantize-dequantize pair that follows `node`, unless lowering made it part of `node`."""
    for half in ("quantize_per", "dequantize"):
        node = next(filter(partial(_is_named, half), node.users), node)
    return node


def _is_named(prefix: str, node: Node) -> bool:
    return ops.name(node).startswith(prefix) and not ops.name(node).endswith("dynamic")


class _Recorder(fx.Interpreter):
    def __init__(
        self, model: fx.GraphModule, layer_at: dict[Node, int], record: Callable[[int, Tensor], None]
    ) -> None:
        super().__init__(model)
        self.extra_traceback = False
        self._layer_at = layer_at
        self._record = record

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if n in self._layer_at and (outputs := float_tensors(value)):
            self._record(self._layer_at[n], outputs[0])
        return value
