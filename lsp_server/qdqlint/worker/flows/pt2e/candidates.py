"""The candidates that a layer's quantizer can express."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from qdqlint.report import Layer, QParams
from qdqlint.report.backend_limits import xnnpack_limit
from qdqlint.report.layer import CUSTOM
from qdqlint.worker.compare.observed import KEEP, Recipe
from qdqlint.worker.flows.config_history import RecordedOverride
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.graphs.pair import RecipesFor
from qdqlint.worker.flows.pt2e.quantizers import dialect_of
from qdqlint.worker.flows.recipes import (
    ACTIVATION_KEYS,
    OBSERVER_KEYS,
    is_same_grid,
    scheme_of,
    standard_recipes,
    weight_formats,
    wider_weights,
)

_EXPRESSIBLE = {
    "xnnpack": {"per-channel", "dynamic", "int4-groups", "float", *ACTIVATION_KEYS},
    "x86": {"per-channel", "dynamic", "float", *ACTIVATION_KEYS},
    "arm": {"per-channel", "float", *ACTIVATION_KEYS},
}
_NOT_UNDER_QAT = {*OBSERVER_KEYS, "int4-groups", "weight-only"}
"""They are written with plain observers, which would switch fake quantization off."""
_WITHOUT_EMBEDDINGS = ("xnnpack", "x86")
"""Beside these, `EmbeddingQuantizer` takes embeddings. It has no config, and lets none stay in float."""


def recipes_for(overrides: Sequence[RecordedOverride], custom: dict[str, Any]) -> RecipesFor:
    extra = [_recipe_of(CUSTOM + name, name, config) for name, config in custom.items()]

    def for_layer(layer: Layer, group: OpGroup) -> list[Recipe]:
        source, recipes = None if layer.override is None else overrides[layer.override], []
        if layer.left_in_float and source:
            recipes = [_recipe_of("default", "quantized like the others", source.config)]
        elif layer.quantized or layer.output_qparams:
            quantizer = source.quantizer if source else None
            if layer.op == "embedding" and group.weight and dialect_of(quantizer) in _WITHOUT_EMBEDDINGS:
                return []
            standard = _standard(layer, group, quantizer)
            if source and getattr(source.config, "is_qat", False):
                standard = [each for each in standard if each.key not in _NOT_UNDER_QAT]
            formats = _formats(layer, standard, dialect_of(quantizer))
            recipes = [_where_it_quantizes(recipe, layer, group) for recipe in standard] + formats
        return recipes + extra if recipes and group.weight_node else recipes

    return for_layer


def _standard(layer: Layer, group: OpGroup, quantizer: Any) -> list[Recipe]:
    from torchao.quantization.pt2e import observer

    fan_in = group.weight.value().shape[1] if group.weight and layer.op == "linear" else None
    activation, dialect = next(iter(layer.input_qparams), layer.output_qparams), dialect_of(quantizer)
    recipes = [
        each
        for each in standard_recipes(observer, layer.weight_qparams, activation, fan_in)
        if (dialect not in _EXPRESSIBLE or each.key in _EXPRESSIBLE[dialect])
        and (each.key != "dynamic" or _has_a_dynamic_kernel(group, dialect))
    ]
    if dialect == "arm":
        return _for_arm(recipes, layer.weight_qparams, activation, quantizer)
    if dialect == "xnnpack":
        recipes = [each for each in recipes if not _stops_xnnpack(each, layer)]
    return [*wider_weights(observer, layer.weight_qparams), *recipes]


def _formats(layer: Layer, shown: Sequence[Recipe], dialect: str) -> list[Recipe]:
    """The present one is always among them, even if the backend cannot run it."""
    now = layer.weight_qparams
    return [
        each
        for each in weight_formats(now, shown)
        if dialect != "xnnpack"
        or not _stops_xnnpack(each, layer)
        or (now and each.weight and is_same_grid(now, each.weight.qparams))
    ]


def _stops_xnnpack(recipe: Recipe, layer: Layer) -> bool:
    """Whether the layer could not be lowered with this candidate."""
    if recipe.weight is None:
        return False
    weight = layer.weight_qparams if recipe.weight is KEEP else recipe.weight.qparams
    inputs = [recipe.inputs.qparams] if recipe.inputs else []
    return bool(xnnpack_limit(layer.op, weight, layer.input_qparams if recipe.inputs is KEEP else inputs))


def _where_it_quantizes(recipe: Recipe, layer: Layer, group: OpGroup) -> Recipe:
    if recipe.key == "float":
        return recipe
    inputs = recipe.inputs if layer.quantized else None
    output = recipe.output if group.quantizes_its_output or not layer.quantized else None
    return dataclasses.replace(recipe, inputs=inputs, output=output)


def _for_arm(
    standard: list[Recipe], weight: QParams | None, activation: QParams | None, quantizer: Any
) -> list[Recipe]:
    """Adds the other width of activations and per-tensor weights, as Arm's own configs have them."""
    is_wide = activation is not None and activation.dtype == "int16"
    is_qat = activation is not None and activation.observer == "moving average"
    is_per_channel = weight is None or weight.granularity == "per-channel"
    # TOSA's int16 has no zero point, and under QAT a plain observer would switch fake quantization off.
    unfit = ACTIVATION_KEYS if is_qat else {"affine"} if is_wide else set()
    *recipes, in_float = (recipe for recipe in standard if recipe.key not in unfit)
    if weight and is_per_channel and weight.quant_max == 127:
        recipes.append(Recipe("per-tensor", "int8 per-tensor", _arm_recipe("int8", False, is_qat).weight))
    if activation and (is_wide or quantizer.tosa_spec.support_extension("int16")):
        recipes.append(_arm_recipe("int8" if is_wide else "int16", is_per_channel, is_qat))
    return [*recipes, in_float]


@cache
def _arm_recipe(width: str, is_per_channel: bool, is_qat: bool) -> Recipe:
    arm = importlib.import_module("executorch.backends.arm.quantizer")
    narrow, wide = arm.get_symmetric_quantization_config, arm.get_symmetric_a16w8_quantization_config
    config = (wide if width == "int16" else narrow)(is_per_channel=is_per_channel, is_qat=is_qat)
    return _recipe_of(width, f"{width} activations", config)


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
