"""Takes the quantized side of the comparison from the converted model itself, with its real kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_arg

from qdqlint.report import Layer
from qdqlint.worker.compare.model_pair import Call, PassHook
from qdqlint.worker.compare.tensors import Batch, as_called, as_float, float_tensors
from qdqlint.worker.flows.fx.graph import TracedGraph
from qdqlint.worker.flows.fx.kernel import Kernel
from qdqlint.worker.flows.fx.recurrent import RecurrentLayer
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import placeholder_values
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.graphs.pair import Candidates, GraphPair
from qdqlint.worker.flows.graphs.sites import Sites
from qdqlint.worker.flows.native.layouts import is_channels_last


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
        self._kernels: dict[OpGroup, Kernel] = {}
        self._lookups: dict[OpGroup, nn.Module] = {}
        self._recurrent: dict[Node, RecurrentLayer] = {}
        self._channels_last: set[Node] | None = None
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
        if self._replica.is_lowered and (kernel := Kernel.of(group, node, self._model)):
            self._kernels[group] = kernel
        elif group.weight and group.op == "embedding" and node.op == "call_module":
            self._lookups[group] = self._model.get_submodule(str(node.target))

    def _add_recurrent(self, group: OpGroup, layer: RecurrentLayer) -> None:
        self._recurrent[group.root], group.weight = layer, layer.weight
        if node := self._converted(group.root):
            self._layer_at[node] = group.layer
        for operand in group.inputs:  # The kernel rounds it itself.
            if (site := self._sites.noisy.get(operand)) and site.qparams.dynamic:
                del self._sites.noisy[operand]

    def run_float(self, batch: Batch, hook: PassHook, comparable_only: bool = True) -> Any:
        if self._channels_last is None and type(hook) is not PassHook:
            self._channels_last = self._find_channels_last(batch)
        return super().run_float(batch, hook, comparable_only)

    @torch.no_grad()
    def _find_channels_last(self, batch: Batch) -> set[Node]:
        """It takes a pass, so it is done only for the kernels without a weight, which keep a layout."""
        found: set[Node] = set()
        if any(not group.weight for group in self._kernels):
            with as_called(0, batch):
                self._run_lowered(batch, lambda node, x: found.add(node) if is_channels_last(x) else None)
        return found

    def _evaluate_in_float(self, node: Node, values: dict[Node, Any], hook: PassHook) -> Any:
        result = super()._evaluate_in_float(node, values, hook)
        if not (layer := self._recurrent.get(node)):
            return result
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        return layer.hooked(hook, Batch(args, dict(kwargs)), result)

    def _call(self, group: OpGroup, operands: dict[Node, Any], output: Tensor) -> Call:
        call = super()._call(group, operands, output)
        if not (kernel := self._kernels.get(group)):
            return call
        run = partial(kernel.run, channels_last=self._channels_last or ())
        return dataclasses.replace(call, alone=partial(run, call.inputs), kernel=run)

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

    def run_quantized(
        self, batch: Batch, record: Callable[[int, Tensor], None], comparable_only: bool = True
    ) -> Any:
        def receive(node: Node, value: Any) -> None:
            if node in self._layer_at and (outputs := float_tensors(value)):
                record(self._layer_at[node], outputs[0])

        return self._run_lowered(batch, receive)

    def _run_lowered(self, batch: Batch, receive: Callable[[Node, Any], None]) -> Any:
        inputs = placeholder_values(self._model.graph.nodes, batch.beside(self._graph.tensors()).cloned())
        for index, (node, value) in enumerate(inputs.items()):
            if index in self._replica.quantized_inputs and value.is_floating_point():
                inputs[node] = torch.quantize_per_tensor_dynamic(value, torch.quint8, False)
        return _Recorder(self._model, receive).run(initial_env=inputs)


def _after_rounding(node: Node) -> Node:
    """The end of the quantize-dequantize pair that follows `node`, unless lowering made it part of `node`."""
    for half in ("quantize_per", "dequantize"):
        node = next(filter(partial(_is_named, half), node.users), node)
    return node


def _is_named(prefix: str, node: Node) -> bool:
    return ops.name(node).startswith(prefix) and not ops.name(node).endswith("dynamic")


class _Recorder(fx.Interpreter):
    def __init__(self, model: fx.GraphModule, receive: Callable[[Node, Any], None]) -> None:
        super().__init__(model)
        self.extra_traceback = False
        self._receive = receive

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        self._receive(n, value)
        return value
