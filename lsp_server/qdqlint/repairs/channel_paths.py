"""Follows a layer's output channels to the layers that can undo a factor on them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qdqlint.repairs.batches import Call
from qdqlint.repairs.graph_layers import GraphLayer, attribute_at, graph_layers, observer_at
from qdqlint.repairs.graph_walk import GraphWalk, graph_of
from qdqlint.repairs.observers import observers_replaced

_KEEP_FACTORS = ("observer", "relu", "leakyrelu", "dropout", "identity", "clone", "contiguous", "to", "float")
_MOVE_VALUES = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "expand"),
    *("select", "slice", "getitem", "split", "splitwithsizes", "chunk", "unbind"),
)
_MIX_ROWS_OF_ARGUMENT = {"scaleddotproductattention": 2, "matmul": 1, "bmm": 1}
_READ_NO_VALUES = ("size", "symsize", "dim", "asserttensormetadata")


@dataclass
class ChannelPath:
    """The writer may divide a movable channel by any positive factor, if the readers multiply it again."""

    writer: GraphLayer
    is_movable: Tensor
    readers: list[tuple[GraphLayer, Tensor]] = field(default_factory=list)
    """Each with the channel that each of its input channels holds."""
    channels: dict[fx.Node, Tensor] = field(default_factory=dict)
    """For a value on the way, the channel of each element. An axis where that is constant has size 1."""


def channel_paths(prepared: nn.Module, call: Call) -> list[ChannelPath]:
    search = _PathSearch(prepared, call)
    paths = map(search.path_from, search.writers.values())
    return [path for path in paths if path.readers and path.is_movable.any()]


def op_name(prepared: nn.Module, node: fx.Node) -> str:
    """One spelling for torch's op, function, method and module."""
    target: Any = node.target
    if observer_at(prepared, node):
        return "observer"
    if node.op == "call_module":
        target = type(attribute_at(prepared, target))
    if node.op != "call_method":
        is_known = str(getattr(target, "__module__", "")).startswith(("torch", "_operator"))
        target = target.__name__.partition(".")[0] if is_known else ""
    return str(target).replace("_", "").lower()


def _without_constant_axes(channels: Tensor) -> Tensor:
    for axis in range(channels.ndim):
        if channels.shape[axis] > 1 and (channels == channels.narrow(axis, 0, 1)).all():
            channels = channels.narrow(axis, 0, 1)
    return channels.clone()


class _PathSearch:
    """Runs the ops that only move values on a tensor of channel numbers, so it needs no rule for each."""

    def __init__(self, prepared: nn.Module, call: Call) -> None:
        self._prepared, self._graph = prepared, graph_of(prepared)
        self._interpreter = fx.Interpreter(prepared, graph=self._graph)
        self._examples: dict[Any, Any] = {}
        walk = GraphWalk(prepared, self._graph, [call])
        with observers_replaced(prepared, {}):
            for node in self._graph.nodes:
                walk.run(node)
                self._examples[node] = tree_map_only(Tensor, lambda x: x.to("meta"), walk.values(node)[0])
        self._uses = Counter(x.target for x in self._graph.nodes if x.op in ("get_attr", "call_module"))
        nodes = self._graph.nodes
        self._readers = graph_layers(prepared, self._graph)
        self._readers |= {each.node: each for each in map(self._multiplier, nodes) if each}
        self.writers = self._readers | {each.node: each for each in map(self._norm, nodes) if each}

    def path_from(self, writer: GraphLayer) -> ChannelPath:
        shape, axis = self._examples[writer.node].shape, self._axis(writer)
        path = ChannelPath(writer, torch.ones(shape[axis], dtype=torch.bool))
        numbers = torch.arange(shape[axis]).view(-1, *[1] * (-axis - 1)).expand(shape)
        found: dict[fx.Node, Any] = {writer.node: numbers}
        pending = set(writer.node.users)
        while pending:
            pending.remove(node := min(pending))
            for source in filter(found.__contains__, node.all_input_nodes):
                # A node passes on the factors of one input. Those of a second one must stay 1.
                is_free = node not in found and tree_leaves((node.args, node.kwargs)).count(source) == 1
                if is_free and (read := self._read_channels(node, source, found[source])) is not None:
                    path.readers.append((self._readers[node], read))
                elif is_free and (passed := self._passed_channels(node, source, found[source])) is not None:
                    found[node] = passed
                    pending |= set(node.users)
                elif not self._reads_no_values(node):
                    for channels in tree_leaves(found[source]):
                        path.is_movable[_without_constant_axes(channels).flatten()] = False
        wanted = [reader.input for reader, _ in path.readers]
        wanted += [node for node in found if observer_at(self._prepared, node)]
        path.channels = {node: _without_constant_axes(found[node]) for node in wanted}
        return path

    def _reads_no_values(self, node: fx.Node) -> bool:
        if node.target is getattr:
            return node.args[1] in ("shape", "ndim", "dtype", "device")
        return op_name(self._prepared, node) in _READ_NO_VALUES

    def _read_channels(self, node: fx.Node, source: fx.Node, channels: Any) -> Tensor | None:
        reader = self._readers.get(node)
        if reader is None or reader.input is not source:
            return None
        read, axis = _without_constant_axes(channels), self._axis(reader)
        is_along_axis = read.numel() == read.shape[axis] == channels.shape[axis]
        return read.flatten() if is_along_axis else None

    def _passed_channels(self, node: fx.Node, source: fx.Node, channels: Any) -> Any:
        """None unless each element of the result has the factor of one channel."""
        name, result = op_name(self._prepared, node), self._examples[node]
        if source not in node.args or not all(
            isinstance(each, Tensor) and each.is_floating_point() for each in tree_leaves(result)
        ):
            return None
        position = node.args.index(source)
        if name in _MOVE_VALUES and position == 0:
            others = [self._examples[each] for each in node.all_input_nodes[1:]]
            if any(isinstance(each, (Tensor, torch.dtype)) for each in tree_leaves((others, node.args))):
                return None
            self._interpreter.env = self._examples | {
                source: tree_map_only(Tensor, Tensor.contiguous, channels)
            }
            return self._interpreter.run_node(node)
        if (position == 0 and name in _KEEP_FACTORS) or (name == "mul" and not _writes_in_place(node)):
            return channels.expand(result.shape)
        if position == _MIX_ROWS_OF_ARGUMENT.get(name) and channels.ndim == result.ndim > 1:
            row = channels[..., :1, :]
            if (channels == row).all():
                if node.kwargs.get("enable_gqa"):
                    row = row.repeat_interleave(result.shape[-3] // row.shape[-3], -3)
                return row.expand(result.shape)
        return None

    def _axis(self, layer: GraphLayer) -> int:
        """Of its channels, counted from the end."""
        weight: Tensor = attribute_at(self._prepared, layer.weight_name)
        is_elementwise = op_name(self._prepared, layer.node) in ("mul", "layernorm", "rmsnorm")
        return weight.shape.index(weight.numel()) - weight.ndim if is_elementwise else 1 - weight.ndim

    def _own_vector(self, node: Any) -> str | None:
        """The name of a constant with one value per channel, if nothing else uses it."""
        if not isinstance(node, fx.Node) or len(node.users) > 1:
            return None
        if observer_at(self._prepared, node):
            return self._own_vector(node.args[0])
        if node.op != "get_attr" or self._uses[node.target] > 1:
            return None
        name, vector = str(node.target), self._examples[node]
        is_in_called_module = any(name.startswith(f"{each}.") for each in self._uses)
        is_vector = vector.is_floating_point() and vector.numel() in set(vector.shape) - {1}
        return name if is_vector and not is_in_called_module else None

    def _multiplier(self, node: fx.Node) -> GraphLayer | None:
        """A constant factor, as a layer with one group for each channel."""
        if op_name(self._prepared, node) != "mul" or len(node.all_input_nodes) != 2 or _writes_in_place(node):
            return None
        for source, constant in (node.all_input_nodes, node.all_input_nodes[::-1]):
            is_broadcast = getattr(self._examples[source], "shape", None) != self._examples[node].shape
            if not is_broadcast and (name := self._own_vector(constant)):
                geometry = {"groups": self._examples[constant].numel()}
                return GraphLayer(node, source, name, None, observer_at(self._prepared, constant), geometry)
        return None

    def _norm(self, node: fx.Node) -> GraphLayer | None:
        if op_name(self._prepared, node) not in ("layernorm", "rmsnorm"):
            return None
        if node.op == "call_module":
            own = attribute_at(self._prepared, node.target).named_parameters(str(node.target), recurse=False)
            names = [name if x.ndim == 1 and self._uses[node.target] == 1 else None for name, x in own]
        else:
            given = dict(zip(("weight", "bias"), node.args[2:], strict=False)) | node.kwargs
            has_bias = isinstance(given.get("bias"), fx.Node)
            names = [self._own_vector(given.get(key)) for key in ("weight", "bias")[: 1 + has_bias]]
        if not names or not all(names):
            return None
        return GraphLayer(node, node.all_input_nodes[0], str(names[0]), [*names, None][1], None, {})


def _writes_in_place(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0].endswith("_")
