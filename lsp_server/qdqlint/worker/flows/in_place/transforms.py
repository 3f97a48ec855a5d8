"""Keeps the user's float model where a library transforms it, as by SmoothQuant, before it quantizes.

The layers are then compared with the transformed model. The history checks that step, and takes the
headline from this one.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from qdqlint.report import Location
from qdqlint.worker import capture
from qdqlint.worker.flows.in_place.shared_copies import frozen_parameter, is_plain, shared_copy
from qdqlint.worker.flows.in_place.spill import set_aside


@dataclass(frozen=True)
class Untransformed:
    """The run's fact about a model: a copy from before the step of this name."""

    model: nn.Module
    name: str
    location: Location | None


def keep_untransformed(model: nn.Module, name: str, location: Location | None) -> None:
    kept: dict[tuple[int, object], Tensor] = {}

    def by_value(module: nn.Module, copy: nn.Module) -> nn.Module:
        for key, value in copy._parameters.items():
            if value is not None and is_plain(value):
                # Tied weights are kept once. One that was just brought to a GPU has no lasting address.
                identity = (value.data_ptr() if value.is_cpu else len(kept), value.shape)
                if identity not in kept:
                    kept[identity] = set_aside(value)
                copy._parameters[key] = frozen_parameter(kept[identity])
        return copy

    capture.state().remember(model, Untransformed(shared_copy(model, by_value), name, location))
