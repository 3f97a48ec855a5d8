"""Finds the modules that share a weight."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from qdqlint.report import Layer
from qdqlint.worker.capture.conversion import CapturedConversion


def with_ties(layers: Sequence[Layer], captured: CapturedConversion) -> tuple[Layer, ...]:
    """The layers of a graph have no modules, and know their ties already."""
    model = captured.runnable()[0]
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    owners: dict[int, list[str]] = defaultdict(list)
    for layer in layers:
        if (
            layer.module in modules
            and (weight := modules[layer.module]._parameters.get("weight")) is not None
        ):
            # A subclass has no memory of its own to tell it by.
            is_plain = type(weight) in (Tensor, nn.Parameter) and weight.data_ptr()
            owners[weight.data_ptr() if is_plain else id(weight)].append(layer.fqn)
    ties = {name: tuple(x for x in names if x != name) for names in owners.values() for name in names}
    return tuple(dataclasses.replace(x, tied_to=ties[x.fqn]) if ties.get(x.fqn) else x for x in layers)
