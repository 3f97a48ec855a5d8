"""The candidate that keeps torch's kernels from saturating, for eager mode and for FX."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial

from torch.ao.quantization import HistogramObserver, MinMaxObserver

from qdqlint.report import Layer, QParams
from qdqlint.report.layer import REDUCE_RANGE
from qdqlint.worker.compare.observed import KEEP, Recipe, Scheme


def with_reduced_range(recipes: Sequence[Recipe], layer: Layer, activation: QParams | None) -> list[Recipe]:
    """For a CPU whose kernels saturate. `activation` describes the observer of the layer's qconfig."""
    if not (layer.weight_qparams and activation and activation.quant_max == 255 and not activation.dynamic):
        return list(recipes)
    qparams = dataclasses.replace(activation, quant_max=127, scale=None, scale_min=None, zero_point=None)
    observer = HistogramObserver if activation.observer == "histogram" else MinMaxObserver
    scheme = Scheme(qparams, partial(observer, quant_min=0, quant_max=127), identity=qparams)
    reduced = Recipe(REDUCE_RANGE, "7-bit activations", KEEP, scheme, scheme)
    others = (dataclasses.replace(x, keeps_kernel_error=True) if _keeps_kernel(x) else x for x in recipes)
    return [reduced, *others]


def _keeps_kernel(recipe: Recipe) -> bool:
    if recipe.weight is None or recipe.inputs is None:
        return False
    inputs = recipe.inputs.qparams
    return recipe.inputs is KEEP or (not inputs.dynamic and inputs.quant_max == 255)
