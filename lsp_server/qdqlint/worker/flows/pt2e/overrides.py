"""What each override really did, read from the annotations that were made, and why a layer stayed float."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import fx

from qdqlint.report import Layer, Override
from qdqlint.worker.flows.config_history import RecordedOverride
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.groups import OpGroup, main_call
from qdqlint.worker.flows.overrides import ConfigChoice, Match, resolve, winners
from qdqlint.worker.flows.pt2e import arm
from qdqlint.worker.flows.pt2e.quantizers import dialect_of, members_of, overrides_of

_QUANTIZABLE = {
    "xnnpack": {"linear", "conv1d", "conv2d", "conv_transpose2d"},
    "x86": {"linear", "conv2d"},
    "arm": {"linear", "conv1d", "conv2d", "conv_transpose2d"},
}
_PRECEDENCE = {"name": 0, "type": 1, "operator": 2, "global": 3}
_FILTERED_OPS = {*ops.WEIGHT_POSITION, *ops.ARITHMETIC}
_MIXED = "X86InductorQuantizer drops a rule that mixes dynamic and static quantization"


class QuantizerOverrides:
    """The overrides of a quantizer at the moment of `prepare_pt2e`. The script may change it afterwards."""

    def __init__(self, quantizer: Any, model: fx.GraphModule) -> None:
        self.entries = overrides_of(quantizer)
        self._members = list(members_of(quantizer))
        self.dialects = [dialect_of(member) for member in self._members]
        filters = {id(x.quantizer): x.key for x in self.entries if x.scope == "filter" and x.key}
        calls = [node for node in model.graph.nodes if ops.name(node) in _FILTERED_OPS]
        self._filtered = {
            member: {_identity(node) for node in calls if not admits(node)}
            for member, admits in filters.items()
        }
        self._found: dict[int, set[tuple[str, str]]] = {}

    def find_nodes(self, prepared: fx.GraphModule) -> None:
        """An override for nodes selects among those that the quantizer's own passes have left."""
        for index, entry in enumerate(self.entries):
            if entry.scope == "nodes":
                self._found[index] = set(map(_identity, arm.found_by(entry.key, prepared)))

    def resolve(
        self, layers: Sequence[Layer], calls: Sequence[list[OpGroup]]
    ) -> tuple[tuple[Override, ...], list[Layer]]:
        """What each override did, and the layers with their override and the reason why they are in float."""
        quantizable = {layer.op for layer in layers if layer.weight_qparams}
        quantizable.update(*(_QUANTIZABLE.get(dialect, ()) for dialect in self.dialects))
        if not any(layer.quantized for layer in layers):
            quantizable.update(("linear", "conv2d"))
        overrides = [self._described(index, entry) for index, entry in enumerate(self.entries)]
        defaults = [index for index, entry in enumerate(self.entries) if entry.scope == "global"][::-1]

        choices, explained = [], []
        for layer, groups in zip(layers, calls, strict=True):
            group = main_call(groups)
            matching = self._matching(group)
            live = [index for index in matching if overrides[index].beaten_by is None]
            annotated = self._annotated_by(group, live)
            matches = [Match(index, is_eligible=index in annotated) for index in matching]
            has_weight = group.weight_node is not None and layer.op in quantizable
            if layer.quantized or has_weight:
                choices.append(ConfigChoice(layer.fqn, layer.quantized, matches))
            sources = (i for i in (*winners(matches), *live, *defaults) if not overrides[i].excludes)
            reason = self._why_float(groups, live) if has_weight else None
            explained.append(dataclasses.replace(layer, override=next(sources, None), left_in_float=reason))

        def why_ignored(index: int, override: Override) -> str | None:
            return self._why_dropped(self.entries[index]) if override.covered else None

        return resolve(overrides, choices, why_ignored), explained

    def _annotated_by(self, group: OpGroup, live: list[int]) -> list[int]:
        """The overrides that the group's annotation agrees with."""
        if live and dialect_of(self.entries[live[0]].quantizer) == "arm":
            # Arm adapts a config to each op, but the first override that it tries always takes the op.
            return live[:1] * (group.is_quantized == (self.entries[live[0]].config is not None))
        return [index for index in live if _has_config(group, self.entries[index].config)]

    def _matching(self, group: OpGroup) -> list[int]:
        """The overrides that select a group, in the order in which the quantizers try them."""
        found = [
            index
            for index, entry in enumerate(self.entries)
            if (_covers(entry, group) or _identity(group.root) in self._found.get(index, ()))
            and _identity(group.root) not in self._filtered.get(id(entry.quantizer), ())
        ]
        position = {id(member): index for index, member in enumerate(self._members)}
        return sorted(found, key=lambda i: (position[id(self.entries[i].quantizer)], self._precedence(i)))

    def _precedence(self, index: int) -> int:
        entry = self.entries[index]
        last_wins = dialect_of(entry.quantizer) == "arm" and not arm.is_legacy(entry.quantizer)
        return -index if last_wins and entry.scope != "global" else _PRECEDENCE[entry.scope]

    def _described(self, index: int, entry: RecordedOverride) -> Override:
        dialect, later = dialect_of(entry.quantizer), enumerate(self.entries[index + 1 :], index + 1)
        replaced_by = next((i for i, each in later if each.sets_the_same_as(entry)), None)
        if dialect == "x86" and len(set(map(_is_dynamic, self.entries))) > 1:
            replaced_by = None  # The later override may be the one that was dropped.
        failure = None if self._found.get(index, True) else "it selects no node of the graph"
        said = entry.scope, _pattern(entry), entry.location, dialect, entry.config is None
        return Override(*said, beaten_by=replaced_by, failure=failure)

    def _why_dropped(self, entry: RecordedOverride) -> str | None:
        if dialect_of(entry.quantizer) != "x86" or not entry.config:
            return None
        first = next(each for each in self.entries if each.quantizer is entry.quantizer and each.config)
        return None if _is_dynamic(entry) == _is_dynamic(first) else _MIXED

    def _why_float(self, groups: list[OpGroup], live: list[int]) -> str | None:
        group = next((each for each in groups if not each.weight), None)
        if group is None or any(self.entries[index].config is None for index in live):
            return None
        if getattr(ops.annotation(group.root), "_annotated", False):
            return None  # A quantizer took it and chose to leave it in float.
        if _identity(group.root) in self._filtered.get(id(self._members[-1]), ()):
            return None
        if not live:
            unannotated = f"{type(self._members[-1]).__name__} did not annotate it"
            return "no rule covers it, and there is no global config" if self.entries else unannotated
        entry = self.entries[live[0]]
        if dialect_of(entry.quantizer) == "xnnpack":
            return _why_xnnpack_skips(group, entry, id(entry.quantizer) in self._filtered)
        return self._why_dropped(entry) or f"{type(entry.quantizer).__name__} has no pattern for it"


def _why_xnnpack_skips(group: OpGroup, entry: RecordedOverride, has_filter: bool) -> str:
    if group.op != "linear" and group.weight_node:
        if _is_dynamic(entry):
            return "XNNPACKQuantizer quantizes only dense 2D convolutions without a ReLU dynamically"
        if entry.scope in ("name", "type"):
            return (
                f"XNNPACKQuantizer's rules by {entry.scope} do not see a convolution's weights, "
                "and its global config skips whatever they name"
            )
        if has_filter:
            return "the filter function admits the convolution, but not its weights or its ReLU"
        if len(group.weight_node.users) > 1:
            return "XNNPACKQuantizer quantizes only the first call of a convolution whose weights are shared"
    return "XNNPACKQuantizer has no pattern for it"


def _identity(node: fx.Node) -> tuple[str, str]:
    """A key that stays the same through prepare and convert, which under QAT replace nodes."""
    return str(next(reversed(node.meta.get("nn_module_stack", {})), "")), ops.name(node)


def _covers(entry: RecordedOverride, group: OpGroup) -> bool:
    stack = ops.module_stack(group.root)
    if entry.scope == "name":
        return any(path == entry.key for path, _ in stack)
    if entry.scope == "type" and isinstance(entry.key, type):
        by_op = dialect_of(entry.quantizer) == "x86" and entry.key.__name__.lower() == group.op
        return by_op or any(cls == ops.qualified_name(entry.key) for _, cls in stack)
    if entry.scope == "operator":
        return str(getattr(entry.key, "__name__", "")).partition(".")[0] == group.op
    return entry.scope == "global"


def _pattern(entry: RecordedOverride) -> str:
    if entry.key is None or isinstance(entry.key, str):
        return entry.key or ""
    if entry.scope == "nodes":
        return arm.describe(entry.key)
    return str(getattr(entry.key, "__name__", "?"))


def _is_dynamic(entry: RecordedOverride) -> bool:
    return bool(getattr(getattr(entry.config, "input_activation", None), "is_dynamic", False))


def _has_config(group: OpGroup, config: Any) -> bool:
    if config is None or not group.is_quantized:
        return config is None and not group.is_quantized
    made = [_essence(spec) for spec in group.input_specs if hasattr(spec, "is_dynamic")]
    if not made:  # It shares another layer's observer.
        return True
    names = ["input_activation"] * bool(group.inputs) + ["weight"] * bool(group.weight)
    return all(_essence(spec) in made for name in names if (spec := getattr(config, name, None)) is not None)


def _essence(spec: Any) -> tuple[Any, ...]:
    """The settings of a spec, without the channel axis, which quantizers adapt to the op."""
    names = ("dtype", "qscheme", "quant_min", "quant_max", "is_dynamic", "observer_or_fake_quant_ctr")
    return tuple(getattr(spec, name, None) for name in names)
