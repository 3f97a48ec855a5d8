"""What each override of a mapping really did, and why a layer stayed float."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qdqlint.report import Layer, Override
from qdqlint.report.layer import CallOrder
from qdqlint.report.module_names import is_inside
from qdqlint.worker.flows.config_history import RecordedOverride
from qdqlint.worker.flows.fx import modules
from qdqlint.worker.flows.fx.graph import TracedGraph
from qdqlint.worker.flows.fx.replica import observed_state
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.observers import describe_observer, is_observer
from qdqlint.worker.flows.overrides import ConfigChoice, Match, resolve, strongest, winner

_QUANTIZABLE = {"linear", *ops.CONVOLUTIONS}
_NAMESPACES = {"operator": operator, "torch": torch, "torch.nn": nn, "torch.nn.functional": nn.functional}
_FUSED = "a rule by type that says None does not reach a fused module; exclude the module by name"


@dataclass(frozen=True)
class NodeAddress:
    """All that a mapping can know a node by."""

    module: str
    types: tuple[Any, ...]
    """In order of precedence."""
    order: tuple[str, Any, int] | None
    qconfig: Any
    """The one that `prepare_fx` gave it."""


def _addresses_of(prepared: fx.GraphModule) -> dict[fx.Node, NodeAddress]:
    state = observed_state(prepared)
    counts: Counter[tuple[str, Any]] = Counter()
    found = {}
    types: tuple[Any, ...]
    for node in prepared.graph.nodes:
        module = prepared.get_submodule(node.target) if node.op == "call_module" else None
        if not node.op.startswith("call_") or is_observer(module):
            continue
        path, cls = state.node_name_to_scope.get(node.name, ("", None))
        if module is None:
            name, types, counted = path, (cls, node.target), (path, node.target)
        else:
            name, types, counted = node.target, (*_types_of(module), cls), (path.rpartition(".")[0], cls)
        order = None if node.op == "call_method" else (*counted, counts[counted])
        counts[counted] += 1
        found[node] = NodeAddress(name, types, order, state.node_name_to_qconfig.get(node.name))
    return found


def _types_of(module: nn.Module) -> tuple[type, ...]:
    parts = (module, *modules.parts_of(modules.in_float(module)), getattr(module, "bn", module))
    return tuple(map(type_before_parametrizations, parts))


def _rank(entry: RecordedOverride, address: NodeAddress) -> tuple[int, int] | None:
    key = entry.key
    if entry.scope == "operator":
        return (0, 0) if key == address.order else None
    if entry.scope == "name":
        return (1, -len(key)) if key and is_inside(address.module, key) else None
    if entry.scope == "regex":
        return (2, 0) if re.match(key, address.module) else None
    if entry.scope == "type":
        return (3, address.types.index(key)) if key in address.types else None
    return 4, 0


def matches_of(entries: Sequence[RecordedOverride], address: NodeAddress) -> list[Match]:
    """The overrides that select a node, in the order in which the library tries them."""
    ranks = ((_rank(entry, address), index) for index, entry in enumerate(entries) if not entry.is_replaced)
    by_qconfig: dict[int, int] = {}
    matches = []
    for position, (_, index) in enumerate(sorted(each for each in ranks if each[0])):
        entry = entries[index]
        # The library wants the same qconfig for every type in a fused module, so those win together.
        rank = by_qconfig.setdefault(id(entry.config), position) if entry.scope == "type" else position
        matches.append(Match(index, rank, (entry.config is None) == (address.qconfig is None)))
    return matches


class MappingOverrides:
    """The overrides of a `QConfigMapping`, held against the qconfigs that `prepare_fx` gave the nodes."""

    def __init__(
        self, entries: Sequence[RecordedOverride], graph: TracedGraph, prepared: fx.GraphModule
    ) -> None:
        self._graph = graph
        self._addresses = _addresses_of(prepared)
        in_use = {strongest(matches_of(entries, each)) for each in self._addresses.values()}
        self._entries = [each for index, each in enumerate(entries) if not each.is_default or index in in_use]

    def address(self, node: fx.Node) -> NodeAddress:
        return self._addresses[self._graph.sources[node]]

    def resolve(
        self, layers: Sequence[Layer], calls: Sequence[list[OpGroup]]
    ) -> tuple[tuple[Override, ...], list[Layer]]:
        """What each override did, and the layers with their override and the reason why they are in float."""
        entries, choices, explained = self._entries, [], []
        for layer, groups in zip(layers, calls, strict=True):
            has_weight = groups[0].weight_node is not None and layer.op in _QUANTIZABLE
            explained.append(layer := self._explained(layer, groups, has_weight))
            for address in (self.address(node) for group in groups for node in group.nodes):
                quantized = layer.quantized and address.qconfig is not None
                matches = matches_of(entries, address)
                choices.append(ConfigChoice(layer.fqn, quantized, matches, layer.quantized or has_weight))

        def why_ignored(index: int, override: Override) -> str | None:
            rival = None if override.beaten_by is None else entries[override.beaten_by].scope
            return _FUSED if (override.scope, rival) == ("type", "global") else None

        found = resolve([self._described(entry) for entry in entries], choices, why_ignored)
        # The user wrote no override of a default mapping, so one that does nothing is no finding.
        idle = {i for i, each in enumerate(found) if entries[i].is_default and not each.taken}
        kept = [i for i, each in enumerate(found) if i not in idle or each.scope == "global"]
        position: dict[int | None, int | None] = {old: new for new, old in enumerate(kept)}
        usual = max(kept, key=lambda i: 0 if found[i].excludes else len(found[i].taken), default=None)
        overrides = tuple(replace(found[i], beaten_by=position.get(found[i].beaten_by)) for i in kept)
        # A layer that no override gives a qconfig would get the most common one.
        position[None] = position.get(usual)
        return overrides, [replace(layer, override=position.get(layer.override)) for layer in explained]

    def _explained(self, layer: Layer, groups: list[OpGroup], has_weight: bool) -> Layer:
        index = winner(matches_of(self._entries, self.address(groups[0].root)))
        won = None if index is None else self._entries[index]
        in_float = next((group for group in groups if has_weight and not group.weight), None)
        return replace(
            layer,
            quantized=any(group.weight for group in groups) if has_weight else layer.quantized,
            override=index if won and won.config is not None else None,
            left_in_float=self._why_float(in_float) if in_float else None,
            call_orders=self._call_orders(layer, groups, won is not None and won.scope == "operator"),
        )

    def _why_float(self, group: OpGroup) -> str | None:
        address = self.address(group.root)
        if not (matches := matches_of(self._entries, address)):
            return "no rule covers it, and there is no global qconfig"
        # Where none won, a mapping that was given to the conversion alone has excluded it.
        if winner(matches) is None or address.qconfig is None:
            return None
        activation, weight = (describe_observer(make()).label for make in address.qconfig[:2])
        return f"the backend has no {group.op} for {activation} activations with {weight} weights"

    def _call_orders(
        self, layer: Layer, groups: list[OpGroup], is_set_by_order: bool
    ) -> tuple[CallOrder, ...]:
        """The calls of the layer that an override by its name would not reach."""
        found = []
        for group in groups:
            for address in map(self.address, group.nodes if layer.quantized else group.nodes[:1]):
                if address.order and (layer.functional or is_set_by_order or address.module != layer.fqn):
                    module, callee, index = address.order
                    if name := _public_name(callee):
                        found.append(CallOrder(module, name, index, address is self.address(group.root)))
        return tuple(dict.fromkeys(found))

    def _described(self, entry: RecordedOverride) -> Override:
        same = (i for i, each in enumerate(self._entries) if each.sets_the_same_as(entry))
        said = entry.scope, _pattern(entry), entry.location, "fx", entry.config is None
        return Override(*said, beaten_by=max(same) if entry.is_replaced else None)


def _public_name(callee: Any) -> str | None:
    name = getattr(callee, "__name__", "")
    homes = (home for home, library in _NAMESPACES.items() if getattr(library, name, None) is callee)
    return next((f"{home}.{name}" for home in homes), None)


def _pattern(entry: RecordedOverride) -> str:
    if entry.scope == "operator":
        module, callee, index = entry.key
        return f'call {index} of {getattr(callee, "__name__", callee)} in "{module}"'
    return "" if entry.scope == "global" else str(getattr(entry.key, "__name__", entry.key))
