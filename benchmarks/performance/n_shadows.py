"""The same four qconfigs for each layer of ResNet-18, against FX N-shadows."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from itertools import product

import timm
import torch
from torch import Tensor, nn
from torch.ao import quantization as fx
from torch.ao.ns import _numeric_suite_fx as suite
from torch.ao.ns.fx.qconfig_multi_mapping import QConfigMultiMapping
from torch.ao.quantization.backend_config import get_native_backend_config
from torchao.quantization.pt2e import observer as pt2e

from benchmarks.performance.contest import Converted
from benchmarks.performance.forked import cost_of
from benchmarks.performance.row import Row
from benchmarks.pretrained import crops
from qdqlint.report import Output
from qdqlint.worker.analysis.script_state import script_state_set_aside
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.observed import ObserverShadows, Recipe
from qdqlint.worker.compare.shadows import ShadowRun
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.recipes import scheme_of

_CANDIDATES = list(product(("MinMaxObserver", "HistogramObserver"), (False, True)))
"""The observer of activations, and whether weights are per-channel."""


@torch.no_grad()
def n_shadows(model: nn.Module, batches: Sequence[Tensor]) -> object:
    weights = {False: fx.default_weight_observer, True: fx.default_per_channel_weight_observer}
    qconfigs = [fx.QConfig(getattr(fx, name), weights[per_channel]) for name, per_channel in _CANDIDATES]
    mapping = QConfigMultiMapping().set_global(qconfigs)
    shadowed = suite.prepare_n_shadows_model(
        copy.deepcopy(model), (batches[0],), mapping, get_native_backend_config()
    )
    for batch in batches:
        shadowed(batch)
    shadowed = suite.convert_n_shadows_model(shadowed)
    suite.loggers_set_enabled(shadowed, True)
    for batch in batches:
        shadowed(batch)
    results = suite.extract_results_n_shadows_model(shadowed)
    compared = suite.create_results_comparison(suite.group_results_by_subgraph(results))
    if {len(layer["candidates"]) for layer in compared.values()} != {len(_CANDIDATES)}:
        raise RuntimeError("N-shadows did not compare every candidate.")
    return compared


def _recipe(observer: str, per_channel: bool) -> Recipe:
    weight = pt2e.default_per_channel_weight_observer if per_channel else pt2e.default_weight_observer
    activation, name = getattr(pt2e, observer), f"{observer}, {per_channel=}"
    return Recipe(name, name, *map(scheme_of, (weight, activation, activation)))


def shadows(models: ModelPair, inputs: Sequence[Tensor]) -> object:
    """With the gradient probes that tell what each candidate does to the model's output."""
    with script_state_set_aside():
        family, recipes = ObserverShadows(), [_recipe(*each) for each in _CANDIDATES]
        for weight in models.weights:
            family.add(weight.site.layer, recipes, weight)
        run, batches = ShadowRun(models, family.build(), None), [Batch((x,)) for x in inputs]
        run.calibrate(batches)
        for seed, batch in enumerate(batches):
            run.add(batch, seed, len(batches))
        return run.attach(models.layers, Output())


def rows() -> list[Row]:
    model, batches = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), crops(8)
    converted = Converted(model, batches)
    theirs = cost_of(partial(n_shadows, model, batches), repeats=1)
    ours = cost_of(lambda: shadows(converted.captured().models, batches))
    speedup = theirs.cpu_s / ours.cpu_s
    return [
        Row(
            "Four candidates per layer, 8 batches",
            f"{ours.cpu_s:.1f} s; FX N-shadows {theirs.cpu_s:.1f} s",
            f"{speedup:.2f}× as fast",
            "3×",
            speedup >= 3,
        )
    ]
