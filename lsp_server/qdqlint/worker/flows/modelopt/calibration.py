"""What a `forward_loop` fed to the model, and what is wrong with that."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.report import Calibration, Layer
from qdqlint.worker import capture
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.flows.modelopt.quantizers import is_linear

_BY_WEIGHTS_ALONE = (None, "max", "mse")


@dataclass
class InputChannels:
    """Sums over the calibration inputs of a linear layer, for each channel."""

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


def methods_of(algorithm: Any) -> list[str | None]:
    steps = algorithm if isinstance(algorithm, list) else [algorithm]
    return [each if each is None or isinstance(each, str) else each.get("method") for each in steps]


def needs_inputs(algorithm: Any) -> bool:
    """Whether it does even where only weights are quantized. Only such an algorithm writes into them."""
    return any(each not in _BY_WEIGHTS_ALONE for each in methods_of(algorithm))


@contextlib.contextmanager
def watching_inputs(run: capture.Listener, model: nn.Module) -> Iterator[dict[nn.Module, InputChannels]]:
    """Of each linear layer that is called in the block."""
    seen: dict[nn.Module, InputChannels] = {}

    def add(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and type(args[0]) is Tensor and args[0].numel():
            with run.recording(), torch.no_grad():
                found = InputChannels.of(args[0])
                seen[module] = seen[module] + found if module in seen else found

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if is_linear(module):
                hooks.enter_context(module.register_forward_pre_hook(add))
        yield seen


def keep_inputs(module: Any, channels: InputChannels) -> None:
    """With the one object of the module's that our copies of it share."""
    if manager := vars(module).get("_dm_attribute_manager"):
        capture.state().remember(manager, channels)


def inputs_of(module: Any) -> InputChannels | None:
    return capture.state().fact(vars(module).get("_dm_attribute_manager"), InputChannels)


def without_range(layers: tuple[Layer, ...]) -> list[str]:
    """The library takes their ranges from each input, without a word. No runtime does."""
    return [x.fqn for x in layers if any(not (each.dynamic or each.observer) for each in x.input_qparams)]


def described(
    layers: tuple[Layer, ...], batches: BatchStore, by_inputs: bool, is_fed: bool
) -> Calibration | None:
    """`by_inputs` says whether the algorithm fits weights to inputs, and `is_fed` whether a layer got any."""
    static = {x.fqn: each for x in layers for each in x.input_qparams if not each.dynamic}
    names = tuple(static) or tuple(x.fqn for x in layers if by_inputs and x.quantized)
    if not names:
        return None
    found = Calibration(batches.count, batches.samples, len(names), location=batches.fed_at)
    if len(without_range(layers)) == len(static) and not (is_fed and not static):
        return replace(found, fault="no data", affected=names)
    broken = tuple(name for name, each in static.items() if not math.isfinite(each.scale or 0.0))
    if broken or not batches.all_finite:
        return replace(found, fault="not finite", affected=broken or names)
    return (
        replace(found, fault="constant", affected=names) if batches.count and batches.all_constant else found
    )
