"""What each rule really did, read from the annotations that were made, and why a layer stayed float."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import fx

from qdqlint.report import Layer, Override
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.groups import Group
from qdqlint.worker.flows.pt2e import arm
from qdqlint.worker.flows.pt2e.quantizers import Rule, dialect_of, members_of, rules_of

_QUANTIZABLE = {
    "xnnpack": {"linear", "conv1d", "conv2d", "conv_transpose2d"},
    "x86": {"linear", "conv2d"},
    "arm": {"linear", "conv1d", "conv2d", "conv_transpose2d"},
}
_PRECEDENCE = {"name": 0, "type": 1, "operator": 2, "global": 3}


class Rules:
    """The rules of a quantizer at the moment of `prepare_pt2e`, which the script may change afterwards."""

    def __init__(self, quantizer: Any, model: fx.GraphModule) -> None:
        self.rules = rules_of(quantizer)
        self._members = list(members_of(quantizer))
        self.dialects = [dialect_of(member) for member in self._members]
        filters = {id(rule.quantizer): rule.key for rule in self.rules if rule.scope == "filter" and rule.key}
        calls = [
            node for node in model.graph.nodes if ops.name(node) in {*ops.WEIGHT_POSITION, *ops.ARITHMETIC}
        ]
        self._filtered = {
            member: {_identity(node) for node in calls if not admits(node)}
            for member, admits in filters.items()
        }
        self._found: dict[int, set[tuple[str, str]]] = {}

    def find_nodes(self, prepared: fx.GraphModule) -> None:
        """A rule for nodes selects among those that the quantizer's own passes have left."""
        for index, rule in enumerate(self.rules):
            if rule.scope == "nodes":
                self._found[index] = set(map(_identity, arm.found_by(rule.key, prepared)))

    def judge(
        self, layers: Sequence[Layer], calls: Sequence[list[Group]]
    ) -> tuple[list[Override], list[Layer]]:
        quantizable = {layer.op for layer in layers if layer.weight_qparams}
        quantizable.update(*(_QUANTIZABLE.get(dialect, ()) for dialect in self.dialects))
        if not any(layer.quantized for layer in layers):
            quantizable.update(("linear", "conv2d"))

        covered: list[list[str]] = [[] for _ in self.rules]
        winners: dict[str, list[int]] = {}
        judged = []
        for layer, groups in zip(layers, calls, strict=True):
            group = next((each for each in groups if each.is_quantized), groups[0])
            matching = self._matching(group)
            has_weight = group.weight_node is not None and layer.op in quantizable
            if layer.quantized or has_weight:
                for index in matching:
                    covered[index].append(layer.fqn)
            live = [index for index in matching if self._replaced_by(index) is None]
            winners[layer.fqn] = self._winners(group, live)
            sources = [
                i for i in (*winners[layer.fqn], *live, *self._globals()) if self.rules[i].config is not None
            ]
            reason = self._why_float(groups, live) if has_weight else None
            judged.append(
                dataclasses.replace(layer, override=next(iter(sources), None), left_in_float=reason)
            )
        return [self._override(index, names, winners) for index, names in enumerate(covered)], judged

    def _winners(self, group: Group, live: list[int]) -> list[int]:
        if live and dialect_of(self.rules[live[0]].quantizer) == "arm":
            # Arm adapts a config to each op, but the first rule that it tries always takes the op.
            return live[:1] * (group.is_quantized == (self.rules[live[0]].config is not None))
        return [index for index in live if _has_config(group, self.rules[index].config)]

    def _globals(self) -> list[int]:
        return [index for index, rule in reversed(list(enumerate(self.rules))) if rule.scope == "global"]

    def _matching(self, group: Group) -> list[int]:
        """In the order in which the quantizers try them."""
        found = [
            index
            for index, rule in enumerate(self.rules)
            if (_covers(rule, group) or _identity(group.root) in self._found.get(index, ()))
            and _identity(group.root) not in self._filtered.get(id(rule.quantizer), ())
        ]
        position = {id(member): index for index, member in enumerate(self._members)}
        return sorted(found, key=lambda i: (position[id(self.rules[i].quantizer)], self._precedence(i)))

    def _precedence(self, index: int) -> int:
        rule = self.rules[index]
        last_wins = dialect_of(rule.quantizer) == "arm" and not arm.is_legacy(rule.quantizer)
        return -index if last_wins and rule.scope != "global" else _PRECEDENCE[rule.scope]

    def _replaced_by(self, index: int) -> int | None:
        rule = self.rules[index]
        if dialect_of(rule.quantizer) == "x86" and any(map(_is_dynamic, self.rules)) != all(
            map(_is_dynamic, self.rules)
        ):
            return None  # The later rule may be the one that was dropped.
        later = enumerate(self.rules[index + 1 :], index + 1)
        same = (i for i, other in later if other.quantizer is rule.quantizer and other.scope == rule.scope)
        return next((i for i in same if self.rules[i].key == rule.key), None)

    def _override(self, index: int, covered: list[str], winners: dict[str, list[int]]) -> Override:
        rule = self.rules[index]
        taken = [name for name in covered if index in winners[name]]
        beaten_by = self._replaced_by(index)
        failure = None if self._found.get(index, True) else "it selects no node of the graph"
        if covered and not taken and beaten_by is None:
            failure = self._why_ignored(rule)
            beaten_by = (
                None if failure else next((winners[name][0] for name in covered if winners[name]), None)
            )
        return Override(
            rule.scope,
            _pattern(rule),
            rule.location,
            dialect_of(rule.quantizer),
            excludes=rule.config is None,
            covered=tuple(covered),
            taken=tuple(taken),
            beaten_by=beaten_by,
            failure=failure,
        )

    def _why_ignored(self, rule: Rule) -> str | None:
        siblings = [
            other for other in self.rules if other.quantizer is rule.quantizer and other.config is not None
        ]
        if (
            dialect_of(rule.quantizer) == "x86"
            and rule.config
            and _is_dynamic(rule) != _is_dynamic(siblings[0])
        ):
            return "X86InductorQuantizer drops a rule that mixes dynamic and static quantization"
        return None

    def _why_float(self, groups: list[Group], live: list[int]) -> str | None:
        group = next((each for each in groups if not each.weight), None)
        if group is None or any(self.rules[index].config is None for index in live):
            return None
        if getattr(ops.annotation(group.root), "_annotated", False):
            return None  # A quantizer took it and chose to leave it in float.
        if _identity(group.root) in self._filtered.get(id(self._members[-1]), ()):
            return None
        if not live:
            named = type(self._members[-1]).__name__
            return (
                "no rule covers it, and there is no global config"
                if self.rules
                else f"{named} did not annotate it"
            )
        rule = self.rules[live[0]]
        if dialect_of(rule.quantizer) == "xnnpack":
            return _why_xnnpack_skips(group, rule, id(rule.quantizer) in self._filtered)
        return self._why_ignored(rule) or f"{type(rule.quantizer).__name__} has no pattern for it"


def _why_xnnpack_skips(group: Group, rule: Rule, has_filter: bool) -> str:
    if group.op != "linear" and group.weight_node:
        if _is_dynamic(rule):
            return "XNNPACKQuantizer quantizes only dense 2D convolutions without a ReLU dynamically"
        if rule.scope in ("name", "type"):
            return (
                f"XNNPACKQuantizer's rules by {rule.scope} do not see a convolution's weights, "
                "and its global config skips whatever they name"
            )
        if has_filter:
            return "the filter function admits the convolution, but not its weights or its ReLU"
        if len(group.weight_node.users) > 1:
            return "XNNPACKQuantizer quantizes only the first call of a convolution whose weights are shared"
    return "XNNPACKQuantizer has no pattern for it"


def _identity(node: fx.Node) -> tuple[str, str]:
    """Stays the same through prepare and convert, which under QAT replace nodes."""
    return str(next(reversed(node.meta.get("nn_module_stack", {})), "")), ops.name(node)


def _covers(rule: Rule, group: Group) -> bool:
    stack = ops.module_stack(group.root)
    if rule.scope == "name":
        return any(path == rule.key for path, _ in stack)
    if rule.scope == "type" and isinstance(rule.key, type):
        by_op = dialect_of(rule.quantizer) == "x86" and rule.key.__name__.lower() == group.op
        return by_op or any(cls == ops.qualified_name(rule.key) for _, cls in stack)
    if rule.scope == "operator":
        return str(getattr(rule.key, "__name__", "")).partition(".")[0] == group.op
    return rule.scope == "global"


def _pattern(rule: Rule) -> str:
    if rule.key is None or isinstance(rule.key, str):
        return rule.key or ""
    if rule.scope == "nodes":
        return arm.describe(rule.key)
    return str(getattr(rule.key, "__name__", "?"))


def _is_dynamic(rule: Rule) -> bool:
    return bool(getattr(getattr(rule.config, "input_activation", None), "is_dynamic", False))


def _has_config(group: Group, config: Any) -> bool:
    if config is None or not group.is_quantized:
        return config is None and not group.is_quantized
    made = [_essence(spec) for spec in group.input_specs if hasattr(spec, "is_dynamic")]
    wanted = [
        getattr(config, "input_activation", None),
        getattr(config, "weight", None) if group.weight else None,
    ]
    if not made:  # It shares another layer's observer.
        return True
    return all(
        _essence(spec) in made for spec in wanted if spec is not None and (group.inputs or spec is wanted[1])
    )


def _essence(spec: Any) -> tuple[Any, ...]:
    """Without the channel axis, which quantizers adapt to the op."""
    names = ("dtype", "qscheme", "quant_min", "quant_max", "is_dynamic", "observer_or_fake_quant_ctr")
    return tuple(getattr(spec, name, None) for name in names)
