"""Runs a switchable graph as the float model, as the quantized one, or one layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from qdqlint.report import Conversion, Layer, QParams
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.constructions import tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.model_pair import Call, PassHook, Shadows, Site, Weight
from qdqlint.worker.compare.nesting import map_tensors
from qdqlint.worker.compare.observed import ObserverShadows, Recipe
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Signature
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.graphs.groups import OpGroup, main_call
from qdqlint.worker.flows.graphs.sites import Sites
from qdqlint.worker.flows.observers import describe_calibration

RecipesFor = Callable[[Layer, OpGroup], list[Recipe]]
"""Gives the candidates of a layer, which it gets with its main call."""
Candidates = Callable[[dict[str, Any]], RecipesFor]
"""Gets the configs of the `candidates` setting, by name."""
_Values = dict[Node, Any]


class GraphPair:
    """The model pair of a switchable graph, which is the float model with every switch off."""

    def __init__(self, sites: Sites, layers: Sequence[Layer], candidates: Candidates) -> None:
        self.layers = layers
        self.weights: Sequence[Weight] = list(sites.weights.values())
        self.groups = sites.groups
        self._candidates = candidates
        self._sites = sites
        self._graph = graph = sites.graph
        self.signature = _signature(sites)
        self._steps = [node for node in graph.nodes if node.op.startswith("call_")]
        comparable = [each for each in self.groups if not each.obstacle and ops.is_float_tensor(each.end)]
        self._starts = {group.root: group for group in comparable}
        self._ends = {group.end: group for group in comparable}
        self._fused = {node for group in comparable for node in group.nodes[1:]}
        self._unstable = {group for group in comparable if ops.has_data_dependent_shape(group.end)}

        parameters = (node for group in self.groups for node in group.parameters)
        self._stored: dict[Node, Callable[[], Tensor]] = {
            **{node: cache(partial(graph.rounded_constant, node)) for node in parameters},
            **{node: weight.stored for (_, node), weight in sites.weights.items()},
        }

    def captured(
        self, quantized: nn.Module, export: Export, batches: BatchStore, is_static: bool, **known: Any
    ) -> CapturedConversion:
        """The conversion of these models. `known` are the fields of `Conversion` that only the flow knows."""
        known["calibration"] = describe_calibration(self._sites.observers_by_layer(), batches, is_static)
        known |= {"model": export.root_class.rpartition(".")[2], "tree": tree_of(export.origins)}
        conversion = Conversion(location=user_location(), layers=tuple(self.layers), **known)
        examples = [export.example] if export.example else []
        return CapturedConversion(conversion, self, quantized, self._runnable, batches, examples)

    def shadows(self, custom: dict[str, Any]) -> Shadows:
        family, recipes_for = ObserverShadows(), self._candidates(custom)
        for index, layer in enumerate(self.layers):
            group = main_call(self._sites.calls[index])
            passes_through = group.op in ops.ON_THE_SAME_GRID - ops.JOINS and not layer.readers
            if not (layer.obstacle or passes_through) and (recipes := recipes_for(layer, group)):
                family.add(index, recipes, group.weight or self._float_weight(group))
        return family.build()

    def _float_weight(self, group: OpGroup) -> Weight | None:
        if group.weight_node is None:
            return None
        site = Site(group.layer, "weight", QParams("float32"), None, ops.weight_channel_dim(group.root))
        value = partial(self._graph.constant, group.weight_node)
        return Weight(site, value, value)

    def flattened(self, batch: Batch) -> list[Any]:
        """The batch's values in the order of the graph's placeholders."""
        values = self._graph.bind(batch)
        return [values[node] for node in self._graph.nodes if node.op == "placeholder"]

    def run_float(self, batch: Batch, hook: PassHook, comparable_only: bool = True) -> Any:
        values = self._graph.bind(batch)
        operands: dict[OpGroup, _Values] = {}
        for node in self._steps:
            if group := self._starts.get(node):
                operands[group] = {x: self._keep(values[x]) for x in group.operands if x in values}
            value = self._evaluate_in_float(node, values, hook)
            if site := self._sites.noisy.get(node):
                assert site.quantize
                noise = partial(hook.noise, site, quantized=partial(site.quantize, value))
                value = self._hooked(node, value, noise)
            elif (group := self._ends.get(node)) and isinstance(value, Tensor):
                known = {each: values[each] for each in group.operands if each in values}
                known |= operands.pop(group)
                value = self._hooked(node, value, partial(self._finish_call, group, known, hook))
            self._graph.store(node, value, values)
        return self._graph.result(values, comparable_only)

    def _evaluate_in_float(self, node: Node, values: _Values, hook: PassHook) -> Any:
        return self._graph.evaluate(node, values, owns_input=node in self._fused)

    def _keep(self, value: Any) -> Any:
        """A later in-place op must not reach what a hook holds."""
        return map_tensors(lambda tensor: tensor.detach().clone(), value) if self._graph.mutates else value

    def _hooked(self, node: Node, value: Tensor, hook: Callable[[Tensor], Tensor]) -> Tensor:
        if not self._graph.mutates:
            return hook(value)
        # The value may be a view that others see, so the hook's result goes back into the same memory.
        seen = value.clone()
        result = hook(seen)
        if result is seen:
            return value
        writable = not (value.is_leaf and value.requires_grad) and 0 not in value.stride()
        is_shared = value._base is not None or node in self._graph.overwritten
        return value.copy_(result) if writable and is_shared else result.clone()

    def _finish_call(self, group: OpGroup, operands: _Values, hook: PassHook, output: Tensor) -> Tensor:
        exact = output.detach()
        if group.weight:
            output = hook.noise(group.weight.site, output, partial(self._rerun_stored, group, operands, None))
        return hook.call(group.layer, output, partial(self._call, group, operands, exact))

    def _call(self, group: OpGroup, operands: _Values, output: Tensor) -> Call:
        inputs = tuple(operands[node].detach() for node in group.inputs)
        own_output = group.output_site if group.quantizes_its_output or not group.is_quantized else None

        def alone() -> Tensor:
            pairs = zip(group.input_sites, inputs, strict=True)
            rounded = [site.quantize(value) if site and site.quantize else value for site, value in pairs]
            result = self._rerun_stored(group, operands, rounded) if group.is_quantized else output
            return own_output.quantize(result) if own_output and own_output.quantize else result

        def rerun(others: Sequence[Tensor], weight: Tensor | None) -> Tensor:
            changes = dict(zip(group.inputs, others, strict=True))
            if weight is not None and group.weight_node:
                changes[group.weight_node] = weight
            return self._rerun(group, operands | changes)

        run_alone = alone if group.is_quantized or own_output else None
        return Call(group.layer, inputs, output, run_alone, rerun, group.input_sites, own_output)

    def _rerun_stored(self, group: OpGroup, operands: _Values, inputs: Sequence[Tensor] | None) -> Tensor:
        changes = {
            node: self._graph.repaired[node] for node in group.operands if node in self._graph.repaired
        }
        changes |= {node: self._stored[node]() for node in group.parameters}
        if inputs is not None:
            changes.update(zip(group.inputs, inputs, strict=True))
        return self._rerun(group, operands | changes)

    def _rerun(self, group: OpGroup, values: _Values) -> Tensor:
        if ops.is_in_place(group.root) and group.root not in self._graph.needless_in_place:
            target = group.root.all_input_nodes[0]
            values[target] = values[target].clone()
        for node in group.nodes:
            for missing in (each for each in node.all_input_nodes if each not in values):
                values[missing] = self._graph.constant(missing)
            values[node] = self._graph.evaluate(node, values, owns_input=node is not group.root)
        result: Tensor = values[group.end]
        return result

    def run_quantized(
        self, batch: Batch, record: Callable[[int, Tensor], None], comparable_only: bool = True
    ) -> Any:
        values = self._graph.bind(batch) | self._graph.repaired
        awaited: dict[Node, OpGroup] = {}
        for node in self._steps:
            if node in self._stored:
                value = self._stored[node]()
            elif node in self._graph.repaired:
                value = values[node]
            elif rounding := self._graph.roundings.get(node):
                value = rounding.quantize(values[node.all_input_nodes[0]])
            else:
                value = self._graph.evaluate(node, values, owns_input=node in self._fused)
            if (group := self._ends.get(node)) and group not in self._unstable and isinstance(value, Tensor):
                own_pair = (user for user in node.users if user in self._graph.roundings)
                awaited[next(own_pair, node) if group.quantizes_its_output else node] = group
            if group := awaited.pop(node, None):
                record(group.layer, value)
            self._graph.store(node, value, values)
        return self._graph.result(values, comparable_only)

    def _runnable(self) -> tuple[nn.Module, nn.Module]:
        return (
            _Runnable(lambda batch: self.run_float(batch, PassHook(), comparable_only=False)),
            _Runnable(lambda batch: self.run_quantized(batch, lambda *_: None, comparable_only=False)),
        )


def _signature(sites: Sites) -> Signature:
    graph = sites.graph
    placeholders = [str(node.target) for node in graph.nodes if node.op == "placeholder"]
    names = graph._signature.orig_args if graph._signature else placeholders
    tables = (node.all_input_nodes[0] for node in graph.nodes if ops.name(node) == "embedding")
    return Signature(names, {tuple(graph.constant(each).shape) for each in tables if each in graph.constants})


class _Runnable(nn.Module):
    def __init__(self, run: Callable[[Batch], Any]) -> None:
        super().__init__()
        self._run = run

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(Batch(args, kwargs))
