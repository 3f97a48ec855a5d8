"""What linear layers get during calibration, and the scales that SmoothQuant and AWQ would make of that.

Such a scale multiplies a layer's input, and divides the columns of its weight. These are estimates for
candidates: a library's own search sees whole inputs, and may give several layers one scale.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker import capture
from qdqlint.worker.flows.in_place.transposed import is_linear

_SEARCHED_ROWS = 64
_SCALE_LIMITS = 1e-4, 1e4


@dataclass(frozen=True)
class InputChannels:
    """Sums over the inputs of one layer, for each channel."""

    rows: int
    magnitudes: Tensor
    energies: Tensor
    peaks: Tensor

    @staticmethod
    def of(value: Tensor) -> InputChannels:
        rows = value.detach().reshape(-1, value.shape[-1]).float().abs()
        return InputChannels(len(rows), rows.sum(0), rows.square().sum(0), rows.amax(0))

    def __add__(self, other: InputChannels) -> InputChannels:
        sums = self.magnitudes + other.magnitudes, self.energies + other.energies
        return InputChannels(self.rows + other.rows, *sums, self.peaks.maximum(other.peaks))

    def smoothing_scale(self, alpha: float, weight: Tensor) -> Tensor:
        scale = weight.abs().amax(0).float().pow(1 - alpha) / self.peaks.to(weight.device).pow(alpha)
        return scale.nan_to_num(1.0, 1.0).clamp(*_SCALE_LIMITS)

    def awq_scale(self, rounded: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
        """The best for some of the rows, taking the input's channels to be independent."""
        rows = weight[:: max(1, len(weight) // _SEARCHED_ROWS)].float()
        sizes, energies = (self.magnitudes / self.rows).to(rows), self.energies.to(rows)
        spread = (rows.abs() / rows.abs().amax(1, keepdim=True).clamp(min=1e-30)).mean(0).clamp(min=1e-30)
        gains = [(sizes.pow(i / 10) / spread.pow(1 - i / 10)).clamp(*_SCALE_LIMITS) for i in range(11)]
        scales = [(each.max() * each.min()).sqrt() / each for each in gains]
        losses = [((rounded(rows / each) * each - rows).square() * energies).sum() for each in scales]
        return scales[int(torch.stack(losses).argmin())]


@contextlib.contextmanager
def summing_inputs(run: capture.Listener, model: nn.Module, sums: dict[str, InputChannels]) -> Iterator[None]:
    """Fills `sums`, by the name of each linear layer that is called in the block."""

    def add(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and type(args[0]) is Tensor and args[0].numel():
            with run.recording(), torch.no_grad():
                found = InputChannels.of(args[0])
                sums[name] = sums[name] + found if name in sums else found

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if is_linear(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(add, name)))
        yield
