"""A prepared graph as a switchable one: modules become ops, and the observers that count become switches."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_arg

from qdqlint.worker.compare.nesting import map_tensors
from qdqlint.worker.compare.tensors import Batch, is_dense
from qdqlint.worker.flows.fx import modules
from qdqlint.worker.flows.fx.replica import Replica, observed_state
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import SwitchableGraph, switch
from qdqlint.worker.flows.graphs.ops import PythonOp
from qdqlint.worker.flows.graphs.rounding import Rounding
from qdqlint.worker.flows.observers import is_observer

_DATA_DEPENDENT = {"nonzero", "masked_select", "unique", "unique_consecutive", "argwhere"}
_NOT_TENSORS = {"size", "dim", "numel", "getattr", "len"}


class TracedGraph(SwitchableGraph):
    """The switchable graph of a model that `prepare_fx` has traced.

    `prepared` is a copy of our own, with fake quantization off. `samples` are inputs that may fit it.
    """

    def __init__(self, prepared: fx.GraphModule, replica: Replica, samples: Sequence[Batch]) -> None:
        self.sources: dict[Node, Node] = {}
        """The prepared node behind each op."""
        self._prepared = prepared
        self.replica = replica
        self._samples = samples
        self._graph = fx.Graph()
        self._weights: dict[str, Node] = {}
        super().__init__(prepared, {})

    def _copy(self, converted: fx.GraphModule, observers: Mapping[str, Any]) -> list[Node]:
        copies: dict[Node, Node] = {}
        for node in converted.graph.nodes:
            args: Any = map_arg(node.args, copies.__getitem__)
            kwargs: Any = dict(map_arg(node.kwargs, copies.__getitem__))
            if node.op.startswith("call_"):
                for position, name in enumerate(("input", "weight")):
                    if len(args) == position and name in kwargs and ops.name(node) in ops.WEIGHT_POSITION:
                        args = (*args, kwargs.pop(name))
                copy = self._copy_module if node.op == "call_module" else self._copy_function
                copies[node] = copy(node, args, kwargs)
            else:
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                value = operator.attrgetter(str(node.target))(converted)
                self.attributes[copies[node]] = value.detach() if isinstance(value, Tensor) else value
        self._give_each_reader_its_own(self._graph)
        self.nodes = list(self._graph.nodes)
        self._annotate()
        self._find_values()
        return self.nodes

    def _copy_function(self, node: Node, args: Any, kwargs: Any) -> Node:
        target: Any = node.target
        name = target if node.op == "call_method" else getattr(target, "__name__", "call")
        if node.op == "call_method":
            op = PythonOp(name, lambda x, *args, **kwargs: getattr(x, target)(*args, **kwargs))
        elif target is nn.functional.embedding:
            op, args = PythonOp(name, modules.weight_first(target)), (args[1], args[0], *args[2:])
        else:
            op = PythonOp("slice" if target is operator.getitem else name, target)
            home = getattr(target, "__module__", None) or "torch"
            if home.partition(".")[0] not in ("torch", "_operator", "builtins", "math"):
                op.obstacle = "opaque"
        if name in _DATA_DEPENDENT:
            op.obstacle = "data-dependent shape"
        return self._add(node, op, args, kwargs)

    def _copy_module(self, node: Node, args: Any, kwargs: Any) -> Node:
        path = str(node.target)
        module = self._prepared.get_submodule(path)
        if is_observer(module):
            return self._switched(args[0], self.replica.activations.get(node.name))
        module = modules.in_float(module)
        first, *rest = modules.parts_of(module)
        if not modules.has_a_weight(first):
            return self._add(node, modules.plain_op(module), args, kwargs)
        if path not in self._weights:
            weight = self._graph.create_node("get_attr", f"{path}.weight")
            value: Any = first.weight
            self.attributes[weight] = value.detach()
            self._weights[path] = self._switched(weight, self.replica.weights.get(path))
        op, operands = modules.weighted_op(first), list(args or [kwargs.pop("input")])
        operands.insert(ops.WEIGHT_POSITION[op.__name__], self._weights[path])
        made = self._add(node, op, tuple(operands), kwargs)
        for part in rest:
            made = self._add(node, modules.plain_op(part), (made,), {})
        return made

    def _switched(self, node: Node, rounding: Rounding | None) -> Node:
        if rounding is None:
            return node
        made = self._graph.create_node("call_function", switch, (node,))
        self.roundings[made] = rounding
        return made

    def _add(self, source: Node, op: PythonOp, args: Any, kwargs: Any) -> Node:
        made = self._graph.create_node("call_function", op, args, kwargs, name="op")
        stack = dict(source.meta.get("nn_module_stack", {}))
        if source.op == "call_module":  # Whatever its class, a leaf is a layer of its own name.
            stack = {key: entry for key, entry in stack.items() if entry[0] != source.target}
            stack[f"{source.target}@{source.name}"] = (source.target, nn.Module)
        made.meta.update(nn_module_stack=stack, stack_trace=source.stack_trace)
        self.sources[made] = source
        return made

    def _annotate(self) -> None:
        """Says, as a PT2E quantizer would, which ops ask for quantized inputs and outputs."""
        state = observed_state(self._prepared)
        for node, source in self.sources.items():
            qconfig = state.node_name_to_qconfig.get(source.name)
            if qconfig is not None and source.name in state.observed_node_names:
                found = (self.roundings[user] for user in node.users if user in self.roundings)
                has_scale = any(not each.qparams.dynamic for each in found)
                is_static = has_scale and not getattr(qconfig.activation(), "is_dynamic", False)
                inputs = {each: qconfig for each in node.all_input_nodes if each in self.roundings}
                output = qconfig if is_static else None
                node.meta[ops.ANNOTATION] = SimpleNamespace(input_qspec_map=inputs, output_qspec=output)

    def _find_values(self) -> None:
        """Tracing knows nothing of values, so one pass finds what each op makes and what else it does."""
        for batch in self._samples:
            try:
                self._watch_a_pass(batch.cloned())
                return
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError):
                continue  # `prepare_fx` never runs its example inputs, so they may be anything.
        for node in self.nodes:
            node.meta.pop("val", None)
            operands = node.all_input_nodes
            if ops.name(node) in _NOT_TENSORS or (operands and not any(map(ops.is_float_tensor, operands))):
                node.meta["val"] = None

    def _watch_a_pass(self, batch: Batch) -> None:
        values = {node: map_tensors(Tensor.clone, value) for node, value in self.attributes.items()}
        values |= self._inputs(batch.beside(self.tensors()))
        for node in self.nodes[:-1]:
            value = values.get(node.all_input_nodes[0] if node in self.roundings else node)
            if isinstance(node.target, PythonOp):
                value = _watch_an_op(node, node.target, values)
            node.meta["val"] = None
            if isinstance(value, Tensor) and is_dense(value):
                node.meta["val"] = torch.empty_like(value, device="meta")
            self.store(node, value, values)


def _watch_an_op(node: Node, op: PythonOp, values: Mapping[Node, Any]) -> Any:
    args: Any = map_arg(node.args, values.__getitem__)
    kwargs: Any = map_arg(node.kwargs, values.__getitem__)
    first = args[0] if args and isinstance(node.args[0], Node) else None
    version, random_state = getattr(first, "_version", None), torch.get_rng_state()
    result = op(*args, **kwargs)
    if not torch.equal(random_state, torch.get_rng_state()):
        op.obstacle = "random"
    if isinstance(first, Tensor):
        op.in_place = first._version != version
        parts = result if isinstance(result, tuple | list) else [result]
        op.aliases = _storage(first) in {_storage(part) for part in parts if isinstance(part, Tensor)}
    elif op.function is operator.getitem:
        if first is not None and node.all_input_nodes[0].op != "placeholder":
            node.target = operator.getitem  # An item of a tuple, and no slice of a tensor.
        else:
            op.__name__, op.aliases = "input", first is not None
    return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else id(tensor)
