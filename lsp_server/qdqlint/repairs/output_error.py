"""How far a prepared model's output is from the float model's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qdqlint.repairs.batches import Call, copy_of_call
from qdqlint.repairs.observers import Observer, Rounder, observers_replaced

_MOST_COMPARED_BATCHES = 32


def flat_output(prepared: nn.Module, call: Call) -> Tensor:
    """All of the model's floating-point outputs, as one vector."""
    args, kwargs = copy_of_call(call)
    leaves = tree_leaves(prepared(*args, **kwargs))
    floats = [x.flatten().float() for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]
    if not floats:
        raise ValueError("this repair needs a model with a floating-point output")
    return torch.cat(floats)


class FloatOutputs:
    """The float model's outputs for some of the batches, evenly spread."""

    def __init__(
        self, prepared: nn.Module, calls: list[Call], watchers: Mapping[Observer, Rounder] | None = None
    ) -> None:
        self._prepared, self.calls = prepared, calls[:: math.ceil(len(calls) / _MOST_COMPARED_BATCHES)]
        with observers_replaced(prepared, watchers or {}):
            self.outputs = [flat_output(prepared, call) for call in self.calls]

    def error(self, rounders: Mapping[Observer, Rounder]) -> float:
        """The sum of squares, or infinity for an output that is not a number."""
        with observers_replaced(self._prepared, rounders):
            total = sum(
                float((flat_output(self._prepared, call) - exact).square().sum())
                for call, exact in zip(self.calls, self.outputs, strict=True)
            )
        return math.inf if math.isnan(total) else total
