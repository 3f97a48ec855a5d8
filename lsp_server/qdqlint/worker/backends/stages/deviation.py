"""How far tensors are from the expected ones, in terms of the tolerance."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from qdqlint.report.figures import EXACT_DB
from qdqlint.report.lowering import Deviation, Tolerance
from qdqlint.worker.backends.program import Leaves
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.statistics import ErrorSums

_DYNAMIC_STEPS = 64
"""A kernel that quantizes dynamically picks scales of its own, so it shares no rounding with the graph."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """How finely a tensor can be expected to agree."""

    scale: float | None = None
    dynamic: bool = False

    def step(self, expected: Tensor) -> float | None:
        if self.scale is not None or not expected.is_floating_point():
            return self.scale
        if not self.dynamic and expected.element_size() > 2:
            return None
        span = 2 * float(expected.float().nan_to_num(0, 0, 0).abs().max())
        return span / _DYNAMIC_STEPS if self.dynamic else span * torch.finfo(expected.dtype).eps


def deviation_of(
    name: str, expected: Any, found: Any, precision: Precision, tolerance: Tolerance
) -> Deviation:
    if not isinstance(expected, Tensor | int | float):
        return Deviation(name)
    if not isinstance(found, Tensor | int | float):
        return Deviation(name, malformed=f"is {type(found).__name__}, and no tensor")
    expected, found = (torch.as_tensor(each, device="cpu") for each in (expected, found))
    if expected.shape != found.shape:
        return Deviation(name, malformed=f"has the shape {list(found.shape)}, not {list(expected.shape)}")
    if not expected.numel():
        return Deviation(name)
    step = precision.step(expected)
    want, got = (
        in_float64(torch.view_as_real(each) if each.is_complex() else each) for each in (expected, found)
    )
    allowed = tolerance.atol + tolerance.rtol * want.abs().nan_to_num(0, 0) + tolerance.qtol * (step or 0)
    is_same = (want == got) | (want.isnan() & got.isnan())
    excess = (got - want).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0) - allowed
    index = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape))) if excess.dim() else ()
    wanted, given, margin = (float(each[index]) for each in (want, got, allowed))
    return Deviation(name, index, wanted, given, margin, step, int((excess > 0).sum()), excess.numel())


def worst(deviations: Iterable[Deviation]) -> Deviation:
    """The one furthest out of tolerance, with its tensor's counts summed over all batches."""
    found = list(deviations) or [Deviation("output")]
    first = max(found, key=lambda each: (bool(each.malformed), bool(each.outside), each.error - each.allowed))
    same = [each for each in found if each.tensor == first.tensor]
    outside, values = sum(each.outside for each in same), sum(each.values for each in same)
    return dataclasses.replace(first, outside=outside, values=values)


def output_name(index: int, count: int) -> str:
    return f"output[{index}]" if count > 1 else "output"


def deviation_of_outputs(
    expected: Sequence[Leaves], found: Sequence[Leaves], precisions: Sequence[Precision], tolerance: Tolerance
) -> Deviation:
    if len(expected[0]) != len(found[0]):
        return Deviation("output", malformed=f"has {len(found[0])} tensors, not {len(expected[0])}")
    return worst(
        deviation_of(output_name(index, len(want)), want[index], got[index], precisions[index], tolerance)
        for want, got in zip(expected, found, strict=True)
        for index in range(len(want))
    )


def sqnr_of_outputs(expected: Sequence[Leaves], found: Sequence[Leaves]) -> float:
    """Over the float outputs, or else over the others."""
    pairs = [
        (want, got)
        for wanted, given in zip(expected, found, strict=True)
        for want, got in zip(wanted, given, strict=False)
        if isinstance(want, Tensor) and isinstance(got, Tensor) and want.numel() and not want.is_complex()
    ]
    if any(want.shape != got.shape for want, got in pairs):
        return -EXACT_DB
    sums = ErrorSums()
    for want, got in [pair for pair in pairs if pair[0].is_floating_point()] or pairs:
        sums.add(want, got)
    error = sums.error()
    return error.sqnr_db if error else EXACT_DB
