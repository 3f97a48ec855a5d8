"""What each rule of a mapping really did, and why a layer stayed float."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qdqlint.report import Layer, Override
from qdqlint.report.layer import CallOrder
from qdqlint.worker.flows.fx import modules
from qdqlint.worker.flows.fx.graph import TracedGraph, observed_state
from qdqlint.worker.flows.fx.mappings import Rule
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.groups import Group
from qdqlint.worker.flows.observers import describe_observer, is_observer

_QUANTIZABLE = {"linear", *ops.CONVOLUTIONS}
_NAMESPACES = {"operator": operator, "torch": torch, "torch.nn": nn, "torch.nn.functional": nn.functional}
_FUSED = "a rule by type that says None does not reach a fused module; exclude the module by name"


@dataclass(frozen=True)
class Address:
    """All that a mapping can know a node by."""

    module: str
    types: tuple[Any, ...]
    """In order of precedence."""
    order: tuple[str, Any, int] | None
    qconfig: Any
    """The one that `prepare_fx` gave it."""


def addresses_of(prepared: fx.GraphModule) -> dict[fx.Node, Address]:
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
        found[node] = Address(name, types, order, state.node_name_to_qconfig.get(node.name))
    return found


def _types_of(module: nn.Module) -> tuple[type, ...]:
    parts = (module, *modules.parts_of(modules.in_float(module)), getattr(module, "bn", module))
    return tuple(map(type_before_parametrizations, parts))


def matching(rules: Sequence[Rule], address: Address) -> list[int]:
    """In the order in which the library tries them."""

    def rank(rule: Rule) -> tuple[int, int] | None:
        if rule.scope == "operator":
            return (0, 0) if rule.key == address.order else None
        if rule.scope == "name":
            return (
                (1, -len(rule.key)) if rule.key and f"{address.module}.".startswith(f"{rule.key}.") else None
            )
        if rule.scope == "regex":
            return (2, 0) if re.match(rule.key, address.module) else None
        if rule.scope == "type":
            return (3, address.types.index(rule.key)) if rule.key in address.types else None
        return 4, 0

    ranks = ((rank(rule), index) for index, rule in enumerate(rules) if not rule.is_replaced)
    return [index for _, index in sorted(each for each in ranks if each[0])]


class Judge:
    def __init__(self, rules: Sequence[Rule], graph: TracedGraph, addresses: dict[fx.Node, Address]) -> None:
        self._graph = graph
        self._addresses = addresses
        in_use = {index for address in addresses.values() for index in matching(rules, address)[:1]}
        self.rules = [rule for index, rule in enumerate(rules) if not rule.is_default or index in in_use]
        self._covered: list[list[str]] = [[] for _ in self.rules]
        self._taken: list[list[str]] = [[] for _ in self.rules]
        self._winners: dict[str, int | None] = {}

    def address(self, node: fx.Node) -> Address:
        return self._addresses[self._graph.sources[node]]

    def judge(
        self, layers: Sequence[Layer], calls: Sequence[list[Group]]
    ) -> tuple[list[Override], list[Layer]]:
        judged = [self._judge(layer, groups) for layer, groups in zip(layers, calls, strict=True)]
        # The user wrote no rule of a default mapping, so one that does nothing is no finding.
        kept = [
            i
            for i, rule in enumerate(self.rules)
            if self._taken[i] or rule.scope == "global" or not rule.is_default
        ]
        renumbered: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
        overrides = [self._override(index) for index in kept]
        usual = max(
            kept, key=lambda i: len(self._taken[i]) * (self.rules[i].qconfig is not None), default=None
        )
        return (
            [dataclasses.replace(each, beaten_by=renumbered.get(each.beaten_by)) for each in overrides],
            [
                dataclasses.replace(
                    layer, override=renumbered.get(usual if layer.override is None else layer.override)
                )
                for layer in judged
            ],
        )

    def _winner(self, address: Address) -> int | None:
        found = matching(self.rules, address)
        return next((i for i in found if (self.rules[i].qconfig is None) == (address.qconfig is None)), None)

    def _judge(self, layer: Layer, groups: list[Group]) -> Layer:
        has_weight = groups[0].weight_node is not None and layer.op in _QUANTIZABLE
        is_quantized = any(group.weight for group in groups) if has_weight else layer.quantized
        for address in (self.address(node) for group in groups for node in group.nodes):
            winner = self._winner(address)
            for index in matching(self.rules, address):
                rule = self.rules[index]
                # The library wants the same rule for every type in a fused module.
                wins = winner is not None and (
                    index == winner
                    or (
                        rule.scope == self.rules[winner].scope == "type"
                        and rule.qconfig is self.rules[winner].qconfig
                    )
                )
                if is_quantized or has_weight or rule.qconfig is None:
                    self._covered[index].append(layer.fqn)
                    self._taken[index] += [layer.fqn] * (wins and (is_quantized or rule.qconfig is None))
        winner = self._winners[layer.fqn] = self._winner(self.address(groups[0].root))
        stays = next((group for group in groups if not group.weight), None) if has_weight else None
        return dataclasses.replace(
            layer,
            quantized=is_quantized,
            override=winner if winner is not None and self.rules[winner].qconfig is not None else None,
            left_in_float=self._why_float(stays) if stays else None,
            call_orders=self._call_orders(layer, groups, winner),
        )

    def _why_float(self, group: Group) -> str | None:
        address = self.address(group.root)
        winner = self._winner(address)
        if winner is None:
            # A mapping that is given to the conversion alone may exclude more.
            return (
                None if matching(self.rules, address) else "no rule covers it, and there is no global qconfig"
            )
        if address.qconfig is None:
            return None
        activation, weight = (describe_observer(make()).label for make in address.qconfig[:2])
        return f"the backend has no {group.op} for {activation} activations with {weight} weights"

    def _call_orders(self, layer: Layer, groups: list[Group], winner: int | None) -> tuple[CallOrder, ...]:
        """The calls of the layer that a rule by its name would not reach."""
        by_order = layer.functional or (winner is not None and self.rules[winner].scope == "operator")
        found = []
        for group in groups:
            for address in map(self.address, group.nodes if layer.quantized else group.nodes[:1]):
                if address.order and (by_order or address.module != layer.fqn):
                    module, callee, index = address.order
                    if name := _public_name(callee):
                        found.append(CallOrder(module, name, index, address is self.address(group.root)))
        return tuple(dict.fromkeys(found))

    def _override(self, index: int) -> Override:
        rule = self.rules[index]
        covered, taken = (tuple(dict.fromkeys(names[index])) for names in (self._covered, self._taken))
        beaten_by, failure = None, None
        if rule.is_replaced:
            same = (
                i for i, other in enumerate(self.rules) if (other.scope, other.key) == (rule.scope, rule.key)
            )
            beaten_by = max(same)
        elif not taken:
            beaten_by = next((found for name in covered if (found := self._winners[name]) != index), None)
        if beaten_by is not None and rule.scope == "type" and self.rules[beaten_by].scope == "global":
            beaten_by, failure = None, _FUSED
        excludes = rule.qconfig is None
        return Override(
            rule.scope, _pattern(rule), rule.location, "fx", excludes, covered, taken, beaten_by, failure
        )


def _public_name(callee: Any) -> str | None:
    name = getattr(callee, "__name__", "")
    homes = (home for home, library in _NAMESPACES.items() if getattr(library, name, None) is callee)
    return next((f"{home}.{name}" for home in homes), None)


def _pattern(rule: Rule) -> str:
    if rule.scope == "operator":
        module, callee, index = rule.key
        return f'call {index} of {getattr(callee, "__name__", callee)} in "{module}"'
    return "" if rule.scope == "global" else str(getattr(rule.key, "__name__", rule.key))
