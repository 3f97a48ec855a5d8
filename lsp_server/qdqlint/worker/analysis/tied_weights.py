"""Finds the modules that share a weight."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from qdqlint.report import Layer
from qdqlint.report.layer import FLOAT
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.tensors import address_of, own_parameter


def with_ties(layers: Sequence[Layer], captured: CapturedConversion) -> tuple[Layer, ...]:
    """The layers of a graph have no modules, and know their ties already."""
    ties: dict[str, tuple[str, ...]] = {}
    for model in (captured.quantized, captured.runnable()[0]):
        for names in _sharing(layers, model) if isinstance(model, nn.Module) else ():
            ties |= {name: tuple(each for each in names if each != name) for name in names}
    return tuple(dataclasses.replace(x, tied_to=ties[x.fqn]) if x.fqn in ties else x for x in layers)


def with_free_floats(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Float takes no bytes for a layer whose weight the model holds in float anyway, for another layer."""
    in_float = {layer.fqn for layer in layers if not layer.quantized}

    def corrected(layer: Layer) -> Layer:
        if not layer.quantized or in_float.isdisjoint(layer.tied_to):
            return layer
        candidates = (
            dataclasses.replace(x, weight_bytes=0) if x.key == FLOAT else x for x in layer.candidates
        )
        return dataclasses.replace(layer, candidates=tuple(candidates))

    return tuple(map(corrected, layers))


def _sharing(layers: Sequence[Layer], model: nn.Module) -> list[list[str]]:
    """The groups of layers whose modules hold one weight."""
    modules, owners = dict(model.named_modules()), defaultdict(list)
    for layer in (each for each in layers if not each.functional and each.module in modules):
        if (weight := own_parameter(modules[layer.module], "weight")) is not None:
            owners[address_of(weight)].append(layer.fqn)
    return [names for names in owners.values() if len(names) > 1]
