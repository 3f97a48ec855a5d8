"""Range tuning for activations."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.repairs.batches import as_calls
from qdqlint.repairs.observers import (
    Observer,
    Rounder,
    integer_range,
    observers_of,
    observers_replaced,
    pin_observer,
    round_as,
    rounders_of,
)
from qdqlint.repairs.output_error import FloatOutputs, flat_output

_DESCENT_STEPS = 32
_DESCENT_RATE = 0.2
"""About how far the logarithm of a bound moves in the first step."""
_STEPS_PER_PROBE = 3
_HEADROOM = 1.1
"""A range that fits calibration's values closely would clip those of other inputs."""
_MASKED_BELOW = -5e3
"""Attention masks add -1e4 or less."""


@torch.inference_mode(False)
def tune_activation_ranges(prepared: nn.Module, batches: Iterable[Any]) -> None:
    """Gives each static activation the range that leaves the least error at the model's output.

    All ranges descend together on two errors. That of clipping is measured, by running the float model with
    clipped activations. That of rounding is estimated, from the output's gradient at each activation.
    The new ranges are kept only if the simulated model is better with them.
    """
    seen = _SeenRanges(prepared)
    floats = FloatOutputs(prepared, as_calls(batches), seen.watchers)
    if not (ranges := seen.starting_ranges()):
        return
    tuned = _descend(prepared, floats, ranges, seen.extremes)
    qparams = {x: x._calculate_qparams(*_with_headroom(tuned[x].float(), ranges[x])) for x in tuned}
    rounders = rounders_of(prepared)
    changed = {each: partial(round_as, each, *qparams[each]) for each in qparams}
    if floats.error(rounders | changed) < floats.error(rounders):
        for observer, (scale, zero_point) in qparams.items():
            pin_observer(observer, scale, zero_point)


def _with_headroom(tuned: Tensor, calibrated: tuple[float, float]) -> Tensor:
    """No bound is widened beyond the calibrated one."""
    outmost = tuned.abs().maximum(torch.tensor(calibrated).abs())
    return (_HEADROOM * tuned).clamp(-outmost, outmost)


def _has_tunable_range(observer: Observer) -> bool:
    """Not so for one that is fixed, derived, dynamic, per channel or of a float format."""
    is_static = hasattr(observer, "_calculate_qparams") and not getattr(observer, "is_dynamic", False)
    has_one_range = is_static and hasattr(observer, "min_val") and observer.min_val.ndim == 0
    return has_one_range and not observer.dtype.is_floating_point


class _SeenRanges:
    """The extremes of each activation, with and without what a mask has added."""

    def __init__(self, prepared: nn.Module) -> None:
        self._weights = set(map(id, chain(prepared.parameters(), prepared.buffers())))
        self.extremes: dict[Observer, tuple[float, float]] = {}
        self._unmasked: dict[Observer, tuple[float, float]] = {}
        tunable = filter(_has_tunable_range, observers_of(prepared))
        self.watchers = {observer: partial(self._watch, observer) for observer in tunable}

    def _watch(self, observer: Observer, values: Tensor) -> Tensor:
        if id(values) not in self._weights and values.is_floating_point() and values.numel():
            whole = unmasked = values.aminmax()
            if not whole.min > _MASKED_BELOW:
                unmasked = values.where(values > _MASKED_BELOW, 0).aminmax()
            for extremes, seen in ((self.extremes, whole), (self._unmasked, unmasked)):
                low, high = extremes.get(observer, (0.0, 0.0))
                extremes[observer] = min(low, float(seen.min)), max(high, float(seen.max))
        return values

    def starting_ranges(self) -> dict[Observer, tuple[float, float]]:
        """The calibrated ones, as far as there are values in them."""
        ranges = {}
        for observer, (low, high) in self._unmasked.items():
            scale, zero_point = map(float, observer.calculate_qparams())
            first, last = (end - zero_point for end in integer_range(observer))
            if low < high:
                ranges[observer] = max(low, (first - 0.5) * scale), min(high, (last + 0.5) * scale)
        return ranges


class _Clip(torch.autograd.Function):
    """The gradient of `bounds` has a third entry: the sum of the squared gradients of the rounded values."""

    @staticmethod
    def forward(context: Any, values: Tensor, bounds: Tensor) -> Tensor:
        clipped = values.clamp(float(bounds[0]), float(bounds[1]))
        context.save_for_backward((values - clipped).sign_().char(), values.bool())
        return clipped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        side, is_nonzero = context.saved_tensors
        signed = gradient * side
        outside = signed * side
        inside, both, difference = gradient - outside, outside.sum(), signed.sum()
        sensitivity = (inside * is_nonzero).float().square_().sum()
        return inside, torch.stack([(both - difference) / 2, (both + difference) / 2, sensitivity]).cpu()


def _clipper(bounds: Tensor) -> Rounder:
    """An observer that a tensor shares with its views rounds only once."""
    last = torch.empty(0)

    def clip(values: Tensor) -> Tensor:
        nonlocal last
        if values.untyped_storage().data_ptr() == last.untyped_storage().data_ptr():
            return values
        clipped: Tensor = _Clip.apply(values, bounds)
        last = clipped
        return clipped

    return clip


def _descend(
    prepared: nn.Module,
    floats: FloatOutputs,
    ranges: dict[Observer, tuple[float, float]],
    extremes: dict[Observer, tuple[float, float]],
) -> dict[Observer, Tensor]:
    """Adam on the logarithm of each bound, one batch a step."""
    bounds = torch.tensor(list(ranges.values()), dtype=torch.float64)
    levels = torch.tensor([high - low for low, high in map(integer_range, ranges)])
    is_symmetric = torch.tensor([[each.qscheme == torch.per_tensor_symmetric] for each in ranges])
    outward = torch.tensor([-1.0, 1.0])
    bounds = torch.where(is_symmetric, bounds.abs().amax(1, keepdim=True) * outward, bounds)
    # Where many values lie at a bound, the least clipping would otherwise send it far beyond them all.
    outmost = bounds.new_tensor([extremes[each] for each in ranges]).abs()
    outmost = torch.where(is_symmetric, outmost.amax(1, keepdim=True), outmost)
    mean, square, sensitivities = torch.zeros_like(bounds), torch.zeros_like(bounds), torch.zeros(len(bounds))
    generator, probes = torch.Generator().manual_seed(0), 0
    for step in range(_DESCENT_STEPS):
        index = step % len(floats.calls)
        leaf = nn.functional.pad(bounds, (0, 1)).requires_grad_()
        with torch.enable_grad():
            clippers = dict(zip(ranges, map(_clipper, leaf), strict=True))
        with observers_replaced(prepared, clippers), torch.enable_grad():
            output = flat_output(prepared, floats.calls[index])
        if not output.requires_grad:
            continue
        if probes < 2 or step % _STEPS_PER_PROBE == 0:
            probes += 1
            probe = torch.randn(len(output), generator=generator).sign().to(output)
            sensitivities.lerp_(_bounds_gradient(output, leaf, probe)[:, 2].float(), max(1 / probes, 0.25))
        clipping = _bounds_gradient(output, leaf, 2 * (output.detach() - floats.outputs[index]))[:, :2]
        # Rounding adds a variance of step² / 12 to each value.
        rounding = sensitivities * (bounds[:, 1] - bounds[:, 0]) / levels**2 / 6
        gradient = (clipping + rounding[:, None] * outward) * bounds
        gradient = torch.where(is_symmetric, gradient.sum(1, keepdim=True), gradient)
        mean.lerp_(gradient, max(1 / (step + 1), 0.3))
        square.lerp_(gradient.square(), max(1 / (step + 1), 0.1))
        rate = _DESCENT_RATE * (1 - step / _DESCENT_STEPS)
        bounds = (bounds * (-rate * (mean / square.sqrt()).nan_to_num()).exp()).clamp(-outmost, outmost)
    return dict(zip(ranges, bounds, strict=True))


def _bounds_gradient(output: Tensor, bounds: Tensor, direction: Tensor) -> Tensor:
    """Leaves no gradient on the model's parameters."""
    (gradient,) = torch.autograd.grad(output, bounds, direction, retain_graph=True, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)
