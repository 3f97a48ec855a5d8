"""The candidates that a `QConfig` can express and the native backend can run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.ao.quantization import observer as observers

from qdqlint.report import Layer, QParams
from qdqlint.report.layer import CUSTOM
from qdqlint.worker import capture
from qdqlint.worker.compare.observed import FLOAT_RECIPE, KEEP, Recipe, Scheme
from qdqlint.worker.compare.saturation import kernels_saturate
from qdqlint.worker.flows.config_history import RecordedOverride
from qdqlint.worker.flows.fx.mappings import MultiMappings, overrides_of
from qdqlint.worker.flows.fx.overrides import MappingOverrides, NodeAddress, matches_of
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.graphs.pair import RecipesFor
from qdqlint.worker.flows.native.kernels import has_float16_kernels
from qdqlint.worker.flows.native.reduced_range import with_reduced_range
from qdqlint.worker.flows.observers import describe_observer
from qdqlint.worker.flows.overrides import strongest
from qdqlint.worker.flows.recipes import ACTIVATION_KEYS, scheme_of, standard_recipes

_UNDER_QAT = {"per-channel", "float"}
_RECURRENT = ("lstm", "gru", "rnn")
_FLOAT16 = Recipe("float16", "fp16 weights", Scheme(QParams("float16")), None, None)


def recipes_for(
    mapping: MappingOverrides,
    layers: Sequence[tuple[Layer, list[OpGroup]]],
    is_qat: bool,
    is_decomposed: bool,
    custom: dict[str, Any],
) -> RecipesFor:
    """`layers` are all those of the model, each with its calls."""
    extra = [_recipe_of(CUSTOM + name, name, qconfig) for name, qconfig in custom.items()]
    saturates = not is_decomposed and kernels_saturate()
    reused = {layer.fqn for layer, calls in layers if layer.weight_qparams and len(calls) > 1}
    offers_half = has_float16_kernels() and not is_decomposed
    multis = capture.state().part(MultiMappings)
    own = [overrides_of(each, None) for multi in multis for each in multi.qconfig_mappings_list]

    def like_the_others(layer: Layer) -> Iterator[Recipe]:
        alike = (calls for each, calls in layers if each.weight_qparams and each.override == layer.override)
        qconfig = next(filter(None, (mapping.address(calls[0].root).qconfig for calls in alike)), None)
        if qconfig and (layer.op == "linear" or not describe_observer(qconfig.activation()).dynamic):
            yield _recipe_of("default", "quantized like the others", qconfig)

    def for_layer(layer: Layer, group: OpGroup) -> list[Recipe]:
        address, recipes = mapping.address(group.root), []
        if layer.left_in_float and address.qconfig is None:
            recipes = list(like_the_others(layer))
        elif layer.quantized or layer.output_qparams:
            recipes = list(_standard(layer, address.qconfig, is_qat, offers_half))
        if layer.quantized or group.weight_node:
            recipes += [*_from_multi_mappings(own, address), *extra * (group.weight_node is not None)]
        if saturates and address.qconfig:
            recipes = with_reduced_range(recipes, layer, describe_observer(address.qconfig.activation()))
        if layer.fqn in reused and not is_decomposed:
            recipes = list(map(_with_one_scale_for_all_calls, recipes))
        return recipes if is_decomposed else list(map(_as_it_runs, recipes))

    return for_layer


def _standard(layer: Layer, qconfig: Any, is_qat: bool, offers_half: bool) -> Iterator[Recipe]:
    activation = describe_observer(qconfig.activation()) if qconfig and layer.quantized else None
    if activation is None or "FixedQParams" in (activation.observer or ""):
        yield FLOAT_RECIPE
        return
    keys = _UNDER_QAT if is_qat else {*_UNDER_QAT, *ACTIVATION_KEYS, *["dynamic"] * (layer.op == "linear")}
    if "transpose" in layer.op:
        keys = keys - {"per-channel"}
    recipes = standard_recipes(observers, layer.weight_qparams, activation if layer.input_qparams else None)
    yield from (recipe for recipe in recipes if recipe.key in keys)
    is_integer = layer.weight_qparams is not None and layer.weight_qparams.dtype != "float16"
    if ("dynamic" in keys or layer.op.startswith(_RECURRENT)) and is_integer and offers_half:
        yield _FLOAT16


def _with_one_scale_for_all_calls(recipe: Recipe) -> Recipe:
    """Each call has an observer, but the converted module keeps only one's scale, whichever the qconfig."""
    return dataclasses.replace(recipe, keeps_kernel_error=True) if recipe.output else recipe


def _as_it_runs(recipe: Recipe) -> Recipe:
    if recipe is FLOAT_RECIPE:
        return recipe
    return dataclasses.replace(recipe, inputs=_native(recipe.inputs), output=_native(recipe.output))


def _from_multi_mappings(own: Sequence[list[RecordedOverride]], address: NodeAddress) -> Iterator[Recipe]:
    for number, entries in enumerate(own, 1):
        index = strongest(matches_of(entries, address))
        if index is not None and (qconfig := entries[index].config) is not None:
            yield _recipe_of(f"multi:{number}", f"qconfig {number} of the QConfigMultiMapping", qconfig)


def _recipe_of(key: str, name: str, qconfig: Any) -> Recipe:
    activation = scheme_of(qconfig.activation)
    is_dynamic = activation is not None and activation.qparams.dynamic
    return Recipe(key, name, scheme_of(qconfig.weight), activation, None if is_dynamic else activation)


def _native(scheme: Scheme | None) -> Scheme | None:
    """An activation's scheme as torch's own kernels carry it out."""
    if scheme is None or scheme is KEEP:
        return scheme
    if scheme.observer:
        return dataclasses.replace(scheme, observer=partial(_Saturating, scheme.observer))
    if not scheme.qparams.dynamic:
        return scheme
    if scheme.qparams.dtype == "float16":
        return None
    top = 127 if torch.backends.quantized.engine in ("fbgemm", "x86") else 255
    return Scheme(QParams("uint8", dynamic=True, symmetric=False, quant_min=0, quant_max=top))


class _Saturating:
    """An observer whose range sets the scale, while the tensor saturates at the range of its dtype."""

    def __init__(self, make: Any) -> None:
        self._observer = make()
        self.calculate_qparams = self._observer.calculate_qparams
        limits = torch.iinfo(self._observer.dtype)
        self.quant_min, self.quant_max = limits.min, limits.max

    def to(self, device: torch.device) -> _Saturating:
        self._observer.to(device)
        return self

    def __call__(self, x: Tensor) -> None:
        self._observer(x)
