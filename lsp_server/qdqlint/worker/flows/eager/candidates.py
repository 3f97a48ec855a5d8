"""The qconfigs that one module can be given. It chooses its weight and its output, but never its input."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.ao.quantization import observer

from qdqlint.report import Layer, QParams
from qdqlint.report.layer import CUSTOM, FLOAT, FUSE_NORM, FUSED_WITH
from qdqlint.worker.compare.model_pair import Shadows
from qdqlint.worker.compare.observed import FLOAT_RECIPE, KEEP, ObserverShadows, Recipe, Scheme
from qdqlint.worker.compare.saturation import kernels_saturate
from qdqlint.worker.flows.eager.fusible import NORMS
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.native.functional_module import FunctionalModule
from qdqlint.worker.flows.native.kernels import has_float16_kernels
from qdqlint.worker.flows.native.reduced_range import with_reduced_range
from qdqlint.worker.flows.recipes import OBSERVER_KEYS, scheme_of, standard_recipes

_FLOAT16 = Recipe("float16", "float16 weights", Scheme(QParams("float16")), None, None)
_BETWEEN_STUBS = Recipe(FLOAT, "float", weight=None)
"""Its neighbours are still quantized, and so are its input and its output."""
_WITH_ITS_NORM = Recipe(FUSE_NORM, f"{FUSED_WITH}batch norm", output=None)
"""The norm's own rounding stands for that of the fused layer."""


def build_shadows(
    pairs: Sequence[LayerPair], configurable: Collection[str], is_qat: bool, custom: dict[str, Any]
) -> Shadows:
    family, saturates = ObserverShadows(), kernels_saturate()
    norms = {pair.layer.module for pair in pairs if isinstance(pair.reference, NORMS)}
    for index, pair in enumerate(pairs):
        layer = pair.layer
        if layer.quantized and layer.module in configurable:
            recipes = list(_standard(layer, is_qat))
            if layer.fusible and (rounding := layer.output_qparams):
                recipes.append(_WITH_ITS_NORM if layer.fusible[0] in norms else _with_its_relu(rounding))
            if _can_go_between_stubs(pair):
                recipes.append(_BETWEEN_STUBS)
            for name, qconfig in custom.items() if pair.weight else ():
                output = scheme_of(qconfig.activation) if layer.output_qparams else KEEP
                recipes.append(Recipe(CUSTOM + name, name, scheme_of(qconfig.weight), KEEP, output))
            if saturates:
                recipes = with_reduced_range(recipes, layer, layer.output_qparams)
            if recipes:
                family.add(index, recipes, pair.weight)
    return family.build()


def _standard(layer: Layer, is_qat: bool) -> Iterator[Recipe]:
    weight, output = layer.weight_qparams, layer.output_qparams
    for recipe in standard_recipes(observer, weight, output):
        if recipe.key == "per-channel" and not layer.op.startswith("convtranspose"):
            yield recipe
        elif recipe.key in OBSERVER_KEYS and output and output.observer and not is_qat:
            yield dataclasses.replace(recipe, inputs=KEEP)
    if has_float16_kernels() and any(each.dynamic for each in layer.input_qparams):
        yield _FLOAT16
    if weight and not output:
        yield FLOAT_RECIPE


def _with_its_relu(output: QParams) -> Recipe:
    """The steps that went to negative values then serve the others, unless the range is symmetric."""
    kind = observer.HistogramObserver if output.observer == "histogram" else observer.MinMaxObserver
    dtype = torch.qint8 if output.dtype == "int8" else torch.quint8
    make = partial(kind, dtype=dtype, quant_min=output.quant_min, quant_max=output.quant_max)
    scheme = KEEP if output.symmetric else Scheme(output, make, is_after_relu=True)
    return Recipe(FUSE_NORM, f"{FUSED_WITH}ReLU", output=scheme)


def _can_go_between_stubs(pair: LayerPair) -> bool:
    """A layer without a weight gains by that only if its kernel is wrong."""
    takes_one_tensor = len(pair.input_sites) == 1 and not isinstance(pair.reference, FunctionalModule)
    return bool(pair.layer.output_qparams and (pair.layer.weight_qparams or takes_one_tensor))
