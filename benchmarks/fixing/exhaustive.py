"""`fix` against the best of all assignments of four formats to the six layers of a small model."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

from benchmarks.fixing.packed_size import packed_bytes
from benchmarks.fixing.plain_run import run_fresh
from benchmarks.fixing.project import growth, project_of
from benchmarks.fixing.script import Script
from benchmarks.fixing.table import heading, row, verdict

_FORMATS = {
    "int4-g32": IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "int5-g32": IntxWeightOnlyConfig(torch.int5, PerGroup(32)),
    "int6-g32": IntxWeightOnlyConfig(torch.int6, PerGroup(32)),
    "int8-channel": IntxWeightOnlyConfig(torch.int8, PerAxis(0)),
}
_PARTS_OF_THE_WAY = (0.25, 0.5, 0.75)
"""The sizes, from the smallest assignment to the largest."""
_LEEWAY = 1.05


def _variants(module: nn.Module) -> Iterator[nn.Module]:
    for config in _FORMATS.values() if isinstance(module, nn.Linear) else [None]:
        variant = nn.Sequential(copy.deepcopy(module))
        if config:
            quantize_(variant, config)
        yield variant


def _assignments(
    steps: Sequence[list[nn.Module]], inputs: Tensor, size: int = 0
) -> Iterator[tuple[int, Tensor]]:
    """The bytes and the output of each. Those that start alike share the work."""
    if not steps:
        yield size, inputs
        return
    for variant in steps[0]:
        yield from _assignments(steps[1:], variant(inputs), size + packed_bytes(variant))


def _compare_seed(seed: int) -> None:
    script = Script.of_case("digits_mlp").edited("manual_seed(0)", f"manual_seed({seed})")
    variables, _ = run_fresh(script)
    want, inputs = variables["want"], torch.cat(variables["validation"])

    def loss(got: Tensor) -> float:
        return ((want - got).square().sum() / want.square().sum()).item()

    with torch.no_grad():
        steps = [list(_variants(each)) for each in variables["original"]]
        points = [(size, loss(got)) for size, got in _assignments(steps, inputs)]
    start, largest = packed_bytes(variables["quantized"]), max(points)[0]
    limits = [round(start + part * (largest - start)) for part in _PARTS_OF_THE_WAY]
    with project_of(script) as project:
        plans = [project.fix_with_only(list(_FORMATS), growth(start, each)).script for each in limits]
    for limit, plan in zip(limits, plans, strict=True):
        fixed, _ = run_fresh(plan)
        size, ours = packed_bytes(fixed["quantized"]), loss(fixed["got"])
        losses = [each for bytes_, each in points if bytes_ <= limit]
        row(
            seed,
            f"{limit:,}",
            f"{min(losses):.3g}",
            f"{ours:.3g}, {size:,} bytes",
            f"{1 + sum(each < ours * 0.9999 for each in losses)} of {len(losses)}",
            verdict(f"{ours / min(losses):.3f}×", size <= limit and ours <= _LEEWAY * min(losses)),
            f"at most {_LEEWAY}×",
        )


def compare(seeds: int) -> None:
    heading("seed", "most bytes", "least loss", "the plan's", "its rank", "result", "target")
    for seed in range(seeds):
        _compare_seed(seed)
