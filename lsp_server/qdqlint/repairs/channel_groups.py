"""Finds the channels that can be rescaled without a change to the float function."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Size, Tensor, fx, nn

from qdqlint.repairs.batches import Call
from qdqlint.repairs.channel_paths import op_name
from qdqlint.repairs.graph_layers import GraphLayer, attribute_at, graph_layers
from qdqlint.repairs.graph_walk import GraphWalk, graph_of
from qdqlint.repairs.observers import observers_replaced

_HOMOGENEOUS = ("observer", "relu", "leakyrelu", "prelu", "dropout", "identity", "clone", "contiguous")
_POOLS = ("maxpool", "avgpool", "adaptivemaxpool", "adaptiveavgpool")
_RESHAPES = ("flatten", "view", "reshape", "squeeze", "unsqueeze")
_SHAPE_QUERIES = ("size", "symsize", "dim")


@dataclass
class ChannelGroup:
    """Values that share their channels, as along a residual stream, and all layers that touch them."""

    nodes: set[fx.Node] = field(default_factory=set)
    writers: list[GraphLayer] = field(default_factory=list)
    readers: list[GraphLayer] = field(default_factory=list)

    @property
    def layers(self) -> list[GraphLayer]:
        return self.writers + self.readers


def channel_groups(prepared: nn.Module, call: Call) -> list[ChannelGroup]:
    search = _ChannelSearch(prepared, call)
    groups: list[ChannelGroup] = []
    seen: set[fx.Node] = set()
    for layer in search.layers.values():
        group = ChannelGroup()
        if layer.node not in seen and search.fill(group, layer) and group.readers:
            groups.append(group)
        seen |= group.nodes
    return groups


class _ChannelSearch:
    def __init__(self, prepared: nn.Module, call: Call) -> None:
        graph = graph_of(prepared)
        self._prepared, self.layers = prepared, graph_layers(prepared, graph)
        self._shapes: dict[Any, Size] = {}
        walk = GraphWalk(prepared, graph, [call])
        with observers_replaced(prepared, {}):
            for node in graph.nodes:
                walk.run(node)
                if isinstance(value := walk.values(node)[0], Tensor):
                    self._shapes[node] = value.shape

    def fill(self, group: ChannelGroup, start: GraphLayer) -> bool:
        """Follows the layer's channels both ways. False if they reach anything that a factor would change."""
        axis, pending = self._channel_axis(start), [start.node]
        while pending:
            if (node := pending.pop()) in group.nodes:
                continue
            group.nodes.add(node)
            if (writer := self.layers.get(node)) and self._channel_axis(writer) == axis:
                group.writers.append(writer)
            elif sources := self._sources(node, axis):
                pending += sources
            else:
                return False
            for user in node.users:
                if (reader := self.layers.get(user)) and self._channel_axis(reader) == axis:
                    group.readers.append(reader)
                elif node in self._sources(user, axis):
                    pending.append(user)
                elif op_name(self._prepared, user) not in _SHAPE_QUERIES:
                    return False
        return True

    def _channel_axis(self, layer: GraphLayer) -> int:
        weight: Tensor = attribute_at(self._prepared, layer.weight_name)
        return len(self._shapes[layer.node]) - weight.ndim + 1

    def _sources(self, node: fx.Node, axis: int) -> list[Any]:
        """The inputs from which a positive factor per channel passes to the node's result."""
        name = op_name(self._prepared, node)
        sources = list(node.args[: 2 if name in ("add", "iadd", "sub") else 1])
        if not sources or not all(isinstance(x, fx.Node) and x in self._shapes for x in (node, *sources)):
            return []
        before, after = self._shapes[sources[0]], self._shapes[node]
        if name in ("add", "iadd", "sub"):
            passes = len(sources) == 2 and before == self._shapes[sources[1]]
        elif name[:-2] in _POOLS:
            passes = axis < len(before) - int(name[-2])
        elif name == "mean":
            dims: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
            dims = [dims] if isinstance(dims, int) else dims
            passes = bool(dims) and all(each % len(before) > axis for each in dims)
        else:
            passes = name in _HOMOGENEOUS + _RESHAPES
        return sources if passes and before[: axis + 1] == after[: axis + 1] else []
