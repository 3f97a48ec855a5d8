"""Decides on how many batches the layers are measured. The output is always compared on all."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain

from torch import nn
from torch.nn.parameter import is_lazy

from qdqlint.report.messages import Depth

_LARGE_WEIGHTS = 100_000_000
_REUSED_WEIGHTS = 10_000_000
"""From this size on, a trial gains more by taking the script's own outputs than it pays to confirm them."""
_MACS_PER_BATCH = 10e9
_LEAST_SHARE = 4


class ComputeBudget:
    """Measuring the layers takes about ten passes over a batch, which a large model gets for only some.

    `most` is the `batches` setting, and 0 lifts the bound.
    """

    def __init__(self, model: nn.Module, depth: Depth, most: int) -> None:
        weights = sum(x.numel() for x in chain(model.parameters(), model.buffers()) if not is_lazy(x))
        self._is_trial, self._most = depth == "output", most
        self.may_skip = (
            weights >= _REUSED_WEIGHTS if self._is_trial else bool(most and weights >= _LARGE_WEIGHTS)
        )
        self._batches: int | None = None

    def batches(self, macs_of_a_pass: Callable[[], int]) -> float:
        if not self.may_skip:
            return math.inf
        if self._is_trial:
            return 0
        if self._batches is None:
            affordable = int(self._most * _MACS_PER_BATCH / max(1, macs_of_a_pass()))
            self._batches = max(2, self._most // _LEAST_SHARE, affordable)
        return self._batches if self._batches < self._most else math.inf
