"""The candidates that a layer's quantizer can express."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from qdqlint.report import Layer, QParams
from qdqlint.report.layer import CUSTOM
from qdqlint.worker.compare.model_pair import Shadows, Site, Weight
from qdqlint.worker.compare.observed import ObserverShadows, Recipe
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import SwitchableGraph
from qdqlint.worker.flows.graphs.groups import Group
from qdqlint.worker.flows.pt2e import arm
from qdqlint.worker.flows.pt2e.overrides import Rules
from qdqlint.worker.flows.pt2e.quantizers import dialect_of
from qdqlint.worker.flows.recipes import Cookbook, scheme_of

_OBSERVERS = {"min-max", "histogram", "percentile", "symmetric", "affine"}
_EXPRESSIBLE = {
    "xnnpack": {"per-channel", "dynamic", "weight-only", "int4-groups", "float", *_OBSERVERS},
    "x86": {"per-channel", "dynamic", "float", *_OBSERVERS},
    "arm": {"per-channel", "float", *_OBSERVERS},
}


def build_shadows(
    graph: SwitchableGraph,
    layers: Sequence[Layer],
    calls: Sequence[list[Group]],
    rules: Rules,
    custom: dict[str, Any],
) -> Shadows:
    cookbook = Cookbook(importlib.import_module("torchao.quantization.pt2e.observer"))
    extra = [_recipe_of(CUSTOM + name, name, config) for name, config in custom.items()]
    family = ObserverShadows()
    for index, (layer, groups) in enumerate(zip(layers, calls, strict=True)):
        group = next((each for each in groups if each.is_quantized), groups[0])
        rule = rules.rules[layer.override] if layer.override is not None else None
        dialect = dialect_of(rule.quantizer) if rule else "custom"
        passes_through = group.op in ops.ON_THE_SAME_GRID - ops.JOINS and not layer.readers
        if layer.obstacle or passes_through:
            continue
        recipes = []
        if layer.quantized or layer.output_qparams:
            recipes = list(_standard(cookbook, layer, group, dialect))
            recipes = _for_arm(recipes, layer, rule.quantizer) if rule and dialect == "arm" else recipes
            recipes = [_where_it_quantizes(recipe, layer, group) for recipe in recipes]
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
        if recipe.key != "dynamic" or _has_a_dynamic_kernel(group, dialect):
            yield recipe


def _where_it_quantizes(recipe: Recipe, layer: Layer, group: Group) -> Recipe:
    if recipe.key == "float":
        return recipe
    inputs = recipe.inputs if layer.quantized else None
    output = recipe.output if group.quantizes_its_output or not layer.quantized else None
    return dataclasses.replace(recipe, inputs=inputs, output=output)


def _for_arm(standard: list[Recipe], layer: Layer, quantizer: Any) -> list[Recipe]:
    """Adds the other width of activations and per-tensor weights, as Arm's own configs have them."""
    activation, weight = next(iter(layer.input_qparams), layer.output_qparams), layer.weight_qparams
    is_wide = activation is not None and activation.dtype == "int16"
    is_qat = activation is not None and activation.observer == "moving average"
    is_per_channel = weight is None or weight.granularity == "per-channel"
    # TOSA's int16 has no zero point, and under QAT a plain observer would switch fake quantization off.
    unfit = _OBSERVERS if is_qat else {"affine"} if is_wide else set()
    *recipes, in_float = (recipe for recipe in standard if recipe.key not in unfit)
    if weight and is_per_channel and weight.quant_max == 127:
        recipes.append(Recipe("per-tensor", "int8 per-tensor", _arm_recipe("int8", False, is_qat).weight))
    if activation and (is_wide or arm.has_int16(quantizer)):
        recipes.append(_arm_recipe("int8" if is_wide else "int16", is_per_channel, is_qat))
    return [*recipes, in_float]


@cache  # Layers that have the same recipe share its observers.
def _arm_recipe(width: str, is_per_channel: bool, is_qat: bool) -> Recipe:
    return _recipe_of(width, f"{width} activations", arm.own_config(width, is_per_channel, is_qat))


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
