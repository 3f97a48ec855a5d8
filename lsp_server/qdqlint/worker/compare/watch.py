"""The one float pass over a batch that every measure shares."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from qdqlint.report.messages import Measure
from qdqlint.worker.compare.model_pair import Call, PassHook, Site
from qdqlint.worker.compare.readings import Readings
from qdqlint.worker.compare.tally import Tally
from qdqlint.worker.compare.tensors import as_float
from qdqlint.worker.compare.trace import NoiseTrace, error_of


class Watch(PassHook):
    """Sums up each tensor as it is made, and keeps only what the quantized and the backward pass need."""

    def __init__(self, tally: Tally, measures: Collection[Measure]) -> None:
        self._tally = tally
        self._measures = measures
        self._expected: dict[int, deque[Tensor]] = defaultdict(deque)
        self.trace = NoiseTrace()
        self.readings = Readings()

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        if not value.numel() or not ("local" in self._measures or "impact" in self._measures):
            return value
        error = error_of(value, quantized)
        self._tally.add_noise(site, value, error, self.readings)
        return self.trace.keep(site, value, error) if "impact" in self._measures else value

    @torch.no_grad()
    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        sums = self._tally.layers[layer]
        sums.outputs += output.numel()
        if "local" in self._measures:
            sums.add(describe(), self.readings)
        if "propagated" in self._measures:
            self._expected[layer].append(output.detach())
        return output

    def quantized_call(self, layer: int, output: Tensor) -> None:
        if self._expected[layer] and (value := self._expected[layer].popleft()).shape == output.shape:
            sums = self._tally.layers[layer]
            sums.propagated.add(value, as_float(output), sums.may_hold_masks, self.readings)
