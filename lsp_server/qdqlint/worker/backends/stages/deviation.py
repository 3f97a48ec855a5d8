"""How far tensors are from the expected ones, in terms of the tolerance."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qdqlint.report.figures import EXACT_DB, sqnr_db
from qdqlint.report.lowering import Deviation, Tolerance
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.statistics import ErrorSums
from qdqlint.worker.flows.graphs import ops

_DYNAMIC_STEPS = 64
"""A kernel that quantizes dynamically picks scales of its own, so it shares no rounding with the graph."""


def deviation_of(
    node: Any, expected: Any, found: Any, tolerance: Tolerance, name: str = "output"
) -> Deviation:
    """`node` has computed `expected`, and decides how large a step of quantization is."""
    if not isinstance(expected, Tensor | int | float):
        return Deviation(name)
    if not isinstance(found, Tensor | int | float):
        return Deviation(name, malformed=f"is {type(found).__name__}, and no tensor")
    expected, found = (torch.as_tensor(each, device="cpu") for each in (expected, found))
    if expected.shape != found.shape:
        return Deviation(name, malformed=f"has the shape {list(found.shape)}, not {list(expected.shape)}")
    if not expected.numel():
        return Deviation(name)
    step = _step(node, expected)
    want, got = (
        in_float64(torch.view_as_real(each) if each.is_complex() else each) for each in (expected, found)
    )
    allowed = tolerance.atol + tolerance.rtol * want.abs().nan_to_num(0, 0) + tolerance.qtol * (step or 0)
    is_same = (want == got) | (want.isnan() & got.isnan())
    excess = (got - want).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0) - allowed
    index = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape))) if excess.dim() else ()
    wanted, given, margin = (float(each[index]) for each in (want, got, allowed))
    return Deviation(name, index, wanted, given, margin, step, int((excess > 0).sum()), excess.numel())


def _step(node: Any, expected: Tensor) -> float | None:
    """That of the nearest quantization before `node`, past ops that only rearrange values."""
    is_dynamic = False
    while isinstance(node, Node) and not is_dynamic:
        if qparams := nodes.StaticQParams.of(node):
            return qparams.scale
        is_dynamic = any(map(_is_dynamic, node.all_input_nodes))
        passes_on = nodes.short_name(node) in ops.RESHAPES | ops.SELECTIONS | ops.CLAMPS
        node = node.all_input_nodes[0] if passes_on else None
    if not expected.is_floating_point() or (not is_dynamic and expected.element_size() > 2):
        return None
    span = 2 * float(expected.float().nan_to_num(0, 0, 0).abs().max())
    return span / _DYNAMIC_STEPS if is_dynamic else span * torch.finfo(expected.dtype).eps


def _is_dynamic(node: Node) -> bool:
    while nodes.short_name(node) in ops.RESHAPES:
        node = node.all_input_nodes[0]
    if not nodes.is_dequantize(node):
        return False
    scales = (each.all_input_nodes[0] for each in node.all_input_nodes if each.target is operator.getitem)
    return any(map(nodes.chooses_scales, scales))


def worst(deviations: Iterable[Deviation]) -> Deviation:
    """The one furthest out of tolerance, with its tensor's counts summed over all batches."""
    found = list(deviations) or [Deviation("output")]
    first = max(found, key=lambda each: (bool(each.malformed), bool(each.outside), each.error - each.allowed))
    same = [each for each in found if each.tensor == first.tensor]
    outside, values = sum(each.outside for each in same), sum(each.values for each in same)
    return dataclasses.replace(first, outside=outside, values=values)


def deviation_of_outputs(
    program: Program, expected: Sequence[Leaves], found: Sequence[Leaves], tolerance: Tolerance
) -> Deviation:
    """The outputs of `program` decide how large each one's step is."""
    count, sources = len(expected[0]), dict(enumerate(program.outputs))
    if len(found[0]) != count:
        return Deviation("output", malformed=f"has {len(found[0])} tensors, not {count}")
    names = [f"output[{index}]" if count > 1 else "output" for index in range(count)]
    return worst(
        deviation_of(sources.get(index), want[index], got[index], tolerance, name)
        for want, got in zip(expected, found, strict=True)
        for index, name in enumerate(names)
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
    return sqnr_db(sums.signal, sums.noise)
