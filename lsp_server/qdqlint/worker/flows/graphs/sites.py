"""Charges each quantized tensor of a graph to a layer."""

from __future__ import annotations

from collections import defaultdict
from functools import cache, partial
from typing import Any

from torch.fx import Node

from qdqlint.report.layer import Role
from qdqlint.worker.compare.model_pair import Site, Weight
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import SwitchableGraph
from qdqlint.worker.flows.graphs.groups import OpGroup, find_groups, producer


class Sites:
    """The layers of a graph, and the sites that are charged to each.

    A weight goes to its layer, an activation to its producer, and a model input to its first reader.
    """

    def __init__(self, graph: SwitchableGraph) -> None:
        self.graph = graph
        self._repeats = {node: found for node in graph.roundings if (found := self._already_rounded_by(node))}
        static = (node for node, found in graph.roundings.items() if not found.qparams.dynamic)
        producers = {producer(graph, node) for node in static if node not in self._repeats}
        self.groups = find_groups(graph, producers)
        self.names = list(dict.fromkeys(group.fqn for group in self.groups))
        indices = {name: index for index, name in enumerate(self.names)}
        self._group_of = {node: group for group in self.groups for node in group.nodes}
        self.calls: list[list[OpGroup]] = [[] for _ in self.names]
        """The groups of each layer."""
        for group in self.groups:
            group.layer = indices[group.fqn]
            self.calls[group.layer].append(group)
            self._sort_operands(group)

        self.by_node: dict[Node, Site] = {}
        self.noisy: dict[Node, Site] = {}
        """Without the pairs that find their tensor rounded already, and so change nothing."""
        self.weights: dict[tuple[int, Node], Weight] = {}
        self._charge_activations()
        for group in self.groups:
            self._connect(group)
        self._find_shared_observers()

    def _already_rounded_by(self, node: Node) -> list[Node]:
        found, pending = [], [node.all_input_nodes[0]]
        while pending:
            op = ops.name(source := pending.pop())
            if source in self.graph.roundings:
                if not self.graph.roundings[node].has_the_grid_of(self.graph.roundings[source]):
                    return []
                found.append(source)
            elif ops.is_reshape(source) or (op in ops.ON_THE_SAME_GRID and not ops.is_random(source)):
                pending += source.all_input_nodes[: None if op in ops.JOINS else 1]
            else:
                return []
        return found

    def _sort_operands(self, group: OpGroup) -> None:
        graph = self.graph
        operands = (each for node in group.nodes for each in node.all_input_nodes if each not in group.nodes)
        group.operands = list(dict.fromkeys(operands))
        data = next((x for x in group.root.all_input_nodes if x is not group.weight_node), None)
        for node in group.operands:
            is_fixed = node in graph.constants and not (group.op in ops.LAYERS and node is data)
            if is_fixed and (group.weight_node or node not in graph.roundings):
                group.parameters += [node] * (node in graph.roundings)
            elif ops.is_float_tensor(node) and node in group.root.all_input_nodes:
                group.inputs.append(node)

    def _charge_activations(self) -> None:
        parameters = {node for group in self.groups for node in group.parameters}
        for node, found in self.graph.roundings.items():
            origins = {self.by_node.get(each) for each in self._repeats.get(node, ())}
            maker = self._group_of.get(producer(self.graph, node))
            if len(origins) == 1 and (origin := origins.pop()):
                self.by_node[node] = origin
                continue
            is_output = maker is not None and not found.qparams.dynamic
            readers = self._readers(node)
            owner = maker if is_output else next(iter(readers), None)
            if owner is None or node in parameters:
                continue
            channels_first = any(group.op in ops.CONVOLUTIONS for group in (owner, *readers))
            channel_dim = 1 if channels_first or _is_an_image(node, owner, readers) else -1
            role: Role = "output" if is_output else "input"
            site = self.by_node[node] = Site(owner.layer, role, found.qparams, found.quantize, channel_dim)
            if node not in self._repeats:
                self.noisy[node] = site
            if is_output:
                owner.output_site = owner.output_site or site

    def _readers(self, node: Node) -> list[OpGroup]:
        """The layers that this tensor reaches first."""
        found: dict[OpGroup, None] = {}
        pending, seen = list(node.users), set()
        while pending:
            user = pending.pop(0)
            if user in self._group_of:
                found[self._group_of[user]] = None
            elif user not in seen:
                seen.add(user)
                pending += user.users
        return list(found)

    def _connect(self, group: OpGroup) -> None:
        # Reading a tensor that its producer quantized does not make a float op a quantized one.
        group.input_sites = tuple(self.by_node.get(x) if group.input_specs else None for x in group.inputs)
        if group.quantizes_its_output and not group.output_site:
            group.output_site = next(filter(None, map(self.by_node.get, group.end.users)), None)
        node = group.weight_node
        if node is not None and node in self.graph.roundings:
            if (group.layer, node) not in self.weights:
                self.weights[group.layer, node] = self._weight(group, node)
            group.weight = self.weights[group.layer, node]

    def _weight(self, group: OpGroup, node: Node) -> Weight:
        graph, channel_dim = self.graph, ops.weight_channel_dim(group.root)
        site = Site(group.layer, "weight", graph.roundings[node].qparams, None, channel_dim)
        return Weight(site, partial(graph.constant, node), cache(partial(graph.rounded_constant, node)))

    def _find_shared_observers(self) -> None:
        sharers: dict[int, dict[Site, None]] = defaultdict(dict)
        for node, site in self.by_node.items():
            observer = self.graph.roundings[node].observer
            if observer is not None and not site.qparams.dynamic:
                sharers[id(observer)][site] = None
        for number, sites in enumerate(each for each in sharers.values() if len(each) > 1):
            for site in sites:
                site.shared_observer = number
                others = (self.names[other.layer] for other in sites if other.layer != site.layer)
                site.shared_with = tuple(dict.fromkeys(others))

    def observers_by_layer(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = defaultdict(list)
        for layer, node in [*((site.layer, node) for node, site in self.by_node.items()), *self.weights]:
            if (observer := self.graph.roundings[node].observer) is not None:
                found[self.names[layer]].append(observer)
        return found

    def holders(self) -> dict[int, list[str]]:
        """For each layer, the others that ask for its output to be quantized."""
        held: dict[int, dict[str, None]] = defaultdict(dict)
        for group in reversed(self.groups):
            follows_its_input = group.op in ops.ON_THE_SAME_GRID - ops.JOINS
            for site in filter(None, () if follows_its_input else group.input_sites):
                if site.role == "output" and site.layer != group.layer:
                    held[site.layer][group.fqn] = None
                    if group.op in ops.JOINS:
                        held[site.layer].update(held[group.layer])
        return {layer: list(reversed(names)) for layer, names in held.items()}


def _is_an_image(node: Node, owner: OpGroup, readers: list[OpGroup]) -> bool:
    has_features_last = any(group.op in ("linear", "matmul", "layer_norm") for group in (owner, *readers))
    return getattr(node.meta.get("val"), "ndim", 0) == 4 and not has_features_last
