"""The candidates that a layer's quantizer can express."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from qdqlint.report import Layer, QParams
from qdqlint.worker.compare.fake_quant import ObserverShadows, Recipe
from qdqlint.worker.compare.subject import Shadows, Site, Weight
from qdqlint.worker.flows.pt2e import ops
from qdqlint.worker.flows.pt2e.graph import SwitchableGraph
from qdqlint.worker.flows.pt2e.groups import Group
from qdqlint.worker.flows.pt2e.overrides import Rules
from qdqlint.worker.flows.pt2e.quantizers import dialect_of
from qdqlint.worker.flows.recipes import Cookbook, scheme_of

_OBSERVERS = {"min-max", "histogram", "percentile", "symmetric", "affine"}
_EXPRESSIBLE = {
    "xnnpack": {"per-channel", "dynamic", "weight-only", "int4-groups", "float", *_OBSERVERS},
    "x86": {"per-channel", "dynamic", "float", *_OBSERVERS},
    "arm": {"per-channel", "int16", "float", *_OBSERVERS},
}


def build_shadows(
    graph: SwitchableGraph,
    layers: Sequence[Layer],
    calls: Sequence[list[Group]],
    rules: Rules,
    custom: dict[str, Any],
) -> Shadows:
    cookbook = Cookbook(importlib.import_module("torchao.quantization.pt2e.observer"))
    extra = [_recipe_of(f"custom:{name}", name, config) for name, config in custom.items()]
    family = ObserverShadows()
    for index, (layer, groups) in enumerate(zip(layers, calls, strict=True)):
        group = next((each for each in groups if each.is_quantized), groups[0])
        rule = rules.rules[layer.override] if layer.override is not None else None
        dialect = dialect_of(rule.quantizer) if rule else "custom"
        passes_through = group.op in ops.ON_THE_SAME_GRID - ops.JOINS and not layer.readers
        if layer.obstacle or passes_through:
            continue
        recipes = (
            list(_standard(cookbook, layer, group, dialect))
            if layer.quantized or layer.output_qparams
            else []
        )
        if layer.left_in_float and rule:
            recipes = [_recipe_of("default", "quantized like the others", rule.config)]
        if recipes:
            family.add(index, recipes + extra * (group.weight_node is not None), weight_of(graph, group))
    return family.build()


def _standard(cookbook: Cookbook, layer: Layer, group: Group, dialect: str) -> Iterator[Recipe]:
    fan_in = group.weight.value().shape[1] if group.weight and layer.op == "linear" else None
    activation = next(iter(layer.input_qparams), layer.output_qparams)
    for recipe in cookbook.recipes(layer.weight_qparams, activation, fan_in):
        if dialect in _EXPRESSIBLE and recipe.key not in _EXPRESSIBLE[dialect]:
            continue
        if recipe.key == "float":
            yield recipe
        elif recipe.key != "dynamic" or _has_a_dynamic_kernel(group, dialect):
            inputs = recipe.inputs if layer.quantized else None
            output = recipe.output if group.quantizes_its_output or not layer.quantized else None
            yield dataclasses.replace(recipe, inputs=inputs, output=output)


def _has_a_dynamic_kernel(group: Group, dialect: str) -> bool:
    if dialect == "xnnpack" and group.op == "conv2d" and group.weight:
        return len(group.nodes) == 1 and group.weight.value().shape[1] > 1
    return group.op == "linear" or dialect == "custom"


def weight_of(graph: SwitchableGraph, group: Group) -> Weight | None:
    node = group.weight_node
    if group.weight or node is None:
        return group.weight
    unquantized = Site(group.layer, "weight", QParams("float32"), None, ops.weight_channel_dim(group.root))
    return Weight(unquantized, lambda: graph.constant(node), lambda: graph.constant(node))


def _recipe_of(key: str, name: str, config: Any) -> Recipe:
    specs = (config.weight, config.input_activation, config.output_activation)
    return Recipe(key, name, *(scheme_of(spec and _observer_factory(spec)) for spec in specs))


def _observer_factory(spec: Any) -> Any:
    names = ("dtype", "quant_min", "quant_max", "qscheme", "is_dynamic", "ch_axis")
    arguments = {name: value for name in names if (value := getattr(spec, name, None)) is not None}
    create = spec.observer_or_fake_quant_ctr
    if "PerChannel" not in repr(create):
        arguments.pop("ch_axis", None)
    return create.with_args(**arguments)
