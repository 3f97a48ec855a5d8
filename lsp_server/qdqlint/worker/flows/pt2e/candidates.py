"""The candidates that a layer's quantizer can express."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from qdqlint.report import Layer
from qdqlint.report.layer import CUSTOM
from qdqlint.worker.compare.model_pair import Shadows
from qdqlint.worker.compare.observed import Recipe
from qdqlint.worker.flows.config_history import RecordedOverride
from qdqlint.worker.flows.graphs.conversion import observer_shadows
from qdqlint.worker.flows.graphs.graph import SwitchableGraph
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.pt2e import arm
from qdqlint.worker.flows.pt2e.quantizers import dialect_of
from qdqlint.worker.flows.recipes import StandardRecipes, scheme_of

_OBSERVERS = {"min-max", "histogram", "percentile", "symmetric", "affine"}
_EXPRESSIBLE = {
    "xnnpack": {"per-channel", "dynamic", "weight-only", "int4-groups", "float", *_OBSERVERS},
    "x86": {"per-channel", "dynamic", "float", *_OBSERVERS},
    "arm": {"per-channel", "float", *_OBSERVERS},
}


def build_shadows(
    graph: SwitchableGraph,
    layers: Sequence[Layer],
    calls: Sequence[list[OpGroup]],
    overrides: Sequence[RecordedOverride],
    custom: dict[str, Any],
) -> Shadows:
    standard = StandardRecipes(importlib.import_module("torchao.quantization.pt2e.observer"))
    extra = [_recipe_of(CUSTOM + name, name, config) for name, config in custom.items()]

    def recipes_for(layer: Layer, group: OpGroup) -> list[Recipe]:
        source = None if layer.override is None else overrides[layer.override]
        dialect, recipes = dialect_of(source.quantizer) if source else "custom", []
        if layer.left_in_float and source:
            recipes = [_recipe_of("default", "quantized like the others", source.config)]
        elif layer.quantized or layer.output_qparams:
            recipes = list(_standard(standard, layer, group, dialect))
            recipes = _for_arm(recipes, layer, source.quantizer) if source and dialect == "arm" else recipes
            recipes = [_where_it_quantizes(recipe, layer, group) for recipe in recipes]
        return recipes + extra if recipes and group.weight_node else recipes

    return observer_shadows(graph, layers, calls, recipes_for)


def _standard(standard: StandardRecipes, layer: Layer, group: OpGroup, dialect: str) -> Iterator[Recipe]:
    fan_in = group.weight.value().shape[1] if group.weight and layer.op == "linear" else None
    activation = next(iter(layer.input_qparams), layer.output_qparams)
    for recipe in standard.recipes(layer.weight_qparams, activation, fan_in):
        if dialect in _EXPRESSIBLE and recipe.key not in _EXPRESSIBLE[dialect]:
            continue
        if recipe.key != "dynamic" or _has_a_dynamic_kernel(group, dialect):
            yield recipe


def _where_it_quantizes(recipe: Recipe, layer: Layer, group: OpGroup) -> Recipe:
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


def _has_a_dynamic_kernel(group: OpGroup, dialect: str) -> bool:
    if dialect == "xnnpack" and group.op == "conv2d" and group.weight:
        return len(group.nodes) == 1 and group.weight.value().shape[1] > 1
    return group.op == "linear" or dialect == "custom"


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
