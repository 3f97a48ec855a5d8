"""A converted graph in which every quantization can be switched off.

Just before `convert_pt2e` folds its constants, the graph holds the float weights, with batch norm folded in,
and a quantize-dequantize pair on every quantized tensor. With all pairs off it is the float model, and with
all on it is the quantized one, so the two need no pairing.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx import _pytree as fx_pytree
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from qdqlint.worker.compare.tensors import Batch, as_float
from qdqlint.worker.flows.graphs import ops, rounding
from qdqlint.worker.flows.graphs.rounding import Rounding
from qdqlint.worker.flows.observers import is_observer


def switch(x: Tensor) -> Tensor:
    """The target of a node that stands for a quantize-dequantize pair."""
    return x


def observers_by_node(prepared: fx.GraphModule) -> dict[str, Any]:
    calls = (node for node in prepared.graph.nodes if node.op == "call_module")
    modules = {node.name: prepared.get_submodule(node.target) for node in calls}
    return {name: module for name, module in modules.items() if is_observer(module)}


class SwitchableGraph:
    """Our copy of a converted graph, with one `switch` node for each quantize-dequantize pair."""

    def __init__(
        self, converted: fx.GraphModule, observers: Mapping[str, Any], trained: bool = False
    ) -> None:
        """A graph that was `trained` is put into evaluation mode, in which it will be deployed."""
        self.roundings: dict[Node, Rounding] = {}
        self.attributes: dict[Node, Any] = {}
        self.repaired: dict[Node, Tensor] = {}
        """The constants that have other values in the quantized model, since a repair has changed them."""
        self._signature = getattr(converted.graph._codegen, "pytree_info", None)
        self.nodes = self._copy(converted, observers)
        for node in self.nodes if trained else ():
            ops.leave_training_mode(node)
        self.output = self.nodes[-1]

        self.stateful: set[Node] = set()
        """The ops that change a buffer."""
        self.buffers: set[Node] = set()
        self.needless_in_place: set[Node] = set()
        """In-place ops whose change nobody else can see, and which may therefore work on a copy."""
        self.overwritten: set[Node] = set()
        """The pairs whose tensor is changed in place later, which only the float model sees through them."""
        self.mutates = False
        self._trace_mutations()

        self.constants: set[Node] = set()
        for node in self.nodes:
            fixed = node.op != "placeholder" and node not in self.buffers and not ops.is_random(node)
            # A layer is one on constant inputs too, as a position embedding is.
            if fixed and ops.name(node) not in ops.LAYERS and self.constants.issuperset(node.all_input_nodes):
                self.constants.add(node)

    def _copy(self, converted: fx.GraphModule, observers: Mapping[str, Any]) -> list[Node]:
        @cache
        def attribute(target: str) -> Any:
            value = attrgetter(target)(converted)
            # The script may go on to train, and an inference tensor cannot enter a backward pass.
            return value.detach().clone() if isinstance(value, Tensor) else value

        graph = fx.Graph()
        copies: dict[Node, Node] = {}
        switches: dict[Node, Node] = {}
        for node in _needed(converted.graph):
            if quantize := rounding.quantize_node(node):
                if quantize not in switches:
                    source = copies[quantize.all_input_nodes[0]]
                    switches[quantize] = made = graph.create_node("call_function", switch, (source,))
                    made.meta = {key: source.meta[key] for key in ("val",) if key in source.meta}
                    origins = (each.name for each in quantize.meta.get("from_node") or ())
                    observer = next((observers[name] for name in origins if name in observers), None)
                    self.roundings[made] = rounding.read(quantize, node, attribute, observer)
                copies[node] = switches[quantize]
                continue
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta["original_name"] = node.name
            if node.op in ("get_attr", "call_module"):
                self.attributes[copies[node]] = attribute(node.target)
        self._give_each_reader_its_own(graph)
        return list(graph.nodes)

    def restore_floats(self, floats: Mapping[str, Tensor]) -> None:
        """Gives the float model these attributes, by name. The quantized one keeps the present ones."""
        originals = {name: each.detach().clone() for name, each in floats.items()}
        for node in (x for x in self.attributes if x.op == "get_attr" and x.target in floats):
            for user in node.users:
                if user in self.roundings:
                    self.repaired[user] = self.rounded_constant(user)
                else:
                    self.repaired[node] = self.attributes[node]
            self.attributes[node] = originals[str(node.target)]

    def _give_each_reader_its_own(self, graph: fx.Graph) -> None:
        """Dynamic quantization is part of the kernel that reads the tensor, and is charged to each reader."""
        for node, found in list(self.roundings.items()):
            for reader in list(node.users)[1:] if found.qparams.dynamic else ():
                with graph.inserting_after(node):
                    own = graph.node_copy(node)
                reader.replace_input_with(node, own)
                self.roundings[own] = found

    def _trace_mutations(self) -> None:
        position = {node: index for index, node in enumerate(self.nodes)}
        base: dict[Node, Node] = {}
        last_read: dict[Node, int] = defaultdict(int)
        for node in self.nodes:
            aliases = node in self.roundings or ops.may_alias_its_input(node)
            root = base[node] = base[node.all_input_nodes[0]] if aliases else node
            if ops.is_in_place(node):
                if root.op == "get_attr":
                    self.stateful.add(node)
                    self.buffers.add(root)
                if root.op in ("get_attr", "placeholder") or last_read[root] > position[node]:
                    self.mutates = True
                    self.overwritten.update(pair for pair in self.roundings if base.get(pair) is root)
                else:
                    self.needless_in_place.add(node)
            last_read[root] = max([last_read[root], *(position[user] for user in node.users)])

    def bind(self, batch: Batch) -> dict[Node, Any]:
        """The values of the placeholders and attributes at the start of a pass."""
        values = {node: value for node, value in self.attributes.items() if node.op == "get_attr"}
        values.update((node, copy.deepcopy(values[node])) for node in self.buffers)
        batch = batch.beside(self.tensors())
        return values | self._inputs(batch.cloned() if self.mutates else batch)

    def _inputs(self, batch: Batch) -> dict[Node, Any]:
        return input_values(self.nodes, self._signature, batch if self._signature else batch.mapped(as_float))

    def store(self, node: Node, value: Any, values: dict[Node, Any]) -> None:
        """Adds a node's value to those of a pass, and drops the ones that no later node reads."""
        values[node] = value
        for operand in node.all_input_nodes:
            if self._last_reader[operand] is node:
                del values[operand]

    @cached_property
    def _last_reader(self) -> dict[Node, Node]:
        return {operand: node for node in self.nodes for operand in node.all_input_nodes}

    def tensors(self) -> Iterator[Tensor]:
        for value in self.attributes.values():
            if isinstance(value, nn.Module):
                yield from value.parameters()
            elif isinstance(value, Tensor):
                yield value

    def evaluate(self, node: Node, values: Mapping[Node, Any], owns_input: bool = False) -> Any:
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        if node in self.needless_in_place and not owns_input:
            args = (args[0].clone(), *args[1:])
        target: Any = self.attributes[node] if node.op == "call_module" else node.target
        if target is torch.ops.aten.max_pool2d.default and _pools_slowly(args[0]):
            pooled = target(args[0].contiguous(memory_format=torch.channels_last), *args[1:], **kwargs)
            return pooled.contiguous()
        return target(*args, **kwargs)

    @torch.no_grad()
    def constant(self, node: Node, is_repaired: bool = False) -> Any:
        if is_repaired and node in self.repaired:
            return self.repaired[node]
        if node.op == "get_attr":
            return self.attributes[node]
        return self.evaluate(node, {each: self.constant(each, is_repaired) for each in node.all_input_nodes})

    def rounded_constant(self, node: Node) -> Tensor:
        if node in self.repaired:
            return self.repaired[node]
        return self.roundings[node].quantize(self.constant(node, is_repaired=True))

    def result(self, values: Mapping[Node, Any], comparable_only: bool) -> Any:
        def leaf(node: Node) -> Any:
            return None if comparable_only and ops.has_data_dependent_shape(node) else values[node]

        leaves: Any = map_arg(self.output.args[0], leaf)
        spec = self._signature and self._signature.out_spec
        if not spec:
            return leaves
        return pytree.tree_unflatten(list(leaves) if isinstance(leaves, tuple | list) else [leaves], spec)


def input_values(nodes: Iterable[Node], signature: Any, batch: Batch) -> dict[Node, Any]:
    """Binds a batch to a graph's placeholders. An exported graph has the `signature` of its nested inputs."""
    if not signature:
        return placeholder_values(nodes, batch)
    names, spec = signature.orig_args, signature.in_spec
    given = {**dict(zip(names, batch.args, strict=False)), **batch.kwargs}
    keywords = pytree.tree_unflatten([None] * spec.num_leaves, spec)[1]
    if missing := [name for name in names if name not in given]:
        raise TypeError(f"the model's input `{missing[0]}` is missing")
    arguments = [given[name] for name in names if name not in keywords]
    leaves = fx_pytree.tree_flatten_spec((arguments, {name: given[name] for name in keywords}), spec)
    return dict(zip((node for node in nodes if node.op == "placeholder"), leaves, strict=True))


def placeholder_values(nodes: Iterable[Node], batch: Batch) -> dict[Node, Any]:
    """Binds a batch to the placeholders of a traced graph, as a call of its `forward` would."""
    args, kwargs = list(batch.args), dict(batch.kwargs)
    values: dict[Node, Any] = {}
    for node in (node for node in nodes if node.op == "placeholder"):
        name = str(node.target)
        if name.startswith("*"):
            values[node] = kwargs if name.startswith("**") else tuple(args)
        elif args or name in kwargs or node.args:
            values[node] = args.pop(0) if args else kwargs.pop(name, *node.args)
        else:
            raise TypeError(f"the model's input `{name}` is missing")
    return values


def _pools_slowly(x: Tensor) -> bool:
    """The CPU kernel is vectorized only over channels that lie last, and gives the same values there."""
    return x.is_cpu and x.dim() == 4 and x.shape[1] >= 8 and x.is_contiguous()


def _needed(graph: fx.Graph) -> list[Node]:
    """The nodes that the outputs or a mutation depend on, without guards and without the inside of pairs."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in needed or node.op in ("placeholder", "output") or ops.is_in_place(node):
            needed.add(node)
            quantize = rounding.quantize_node(node)
            needed.update(quantize.all_input_nodes[:1] if quantize else node.all_input_nodes)
    # A pair takes the place of its first half, which does not see what is changed in place before the second.
    position = {node: index for index, node in enumerate(graph.nodes)}
    return sorted(needed, key=lambda node: (position[rounding.quantize_node(node) or node], position[node]))
