"""ResNet-18 under PT2E, against torchao's numeric debugger."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import timm
import torch
from torch import Tensor
from torchao.quantization import pt2e

from benchmarks.performance.contest import Converted
from benchmarks.performance.forked import cost_of
from benchmarks.performance.row import Row
from benchmarks.pretrained import crops


@torch.no_grad()
def debug(converted: Converted, batches: Sequence[Tensor]) -> list[object]:
    models = converted.float_model, converted.quantized_model
    logged = [pt2e.prepare_for_propagation_comparison(model) for model in models]
    for batch in batches:
        for model in logged:
            model(batch)
    summaries = pt2e.compare_results(*map(pt2e.extract_results_from_loggers, logged))
    return [result.sqnr for summary in summaries.values() for result in summary.results]


def _workload() -> tuple[Converted, list[Tensor]]:
    batches = crops(40)
    return Converted(timm.create_model("resnet18.a1_in1k", pretrained=True), batches[:8]), batches


def rows() -> list[Row]:
    converted, batches = _workload()
    theirs = cost_of(partial(debug, converted, batches))
    propagated = cost_of(partial(converted.analyze, batches, ("propagated",)))
    whole, few = (cost_of(partial(converted.analyze, batches[:count])) for count in (40, 4))
    speedups = [theirs.cpu_s / ours.cpu_s for ours in (propagated, whole)]
    part, growth = whole.added_mb / theirs.added_mb, whole.added_mb / few.added_mb - 1
    return [
        Row(
            "Propagated error alone, 40 batches",
            f"{propagated.cpu_s:.1f} s; torchao's debugger {theirs.cpu_s:.1f} s",
            f"{speedups[0]:.2f}× as fast",
            "2×",
            speedups[0] >= 2,
        ),
        Row(
            "Local, propagated, weight and impact, 40 batches",
            f"{whole.cpu_s:.1f} s; the debugger, propagated alone, {theirs.cpu_s:.1f} s",
            f"{speedups[1]:.2f}× as fast",
            "1×",
            speedups[1] >= 1,
        ),
        Row(
            "Added memory, 40 batches",
            f"{whole.added_mb:,.0f} MB; the debugger {theirs.added_mb:,.0f} MB",
            f"{part:.3f}×",
            "0.1×",
            part <= 0.1,
        ),
        Row(
            "Added memory, 40 batches against 4",
            f"{whole.added_mb:,.0f} MB; {few.added_mb:,.0f} MB",
            f"{growth:+.0%}",
            "within 10%",
            abs(growth) <= 0.1,
        ),
    ]


def print_profile() -> None:
    """The operators that take the most time in the whole comparison."""
    converted, batches = _workload()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        converted.analyze(batches)
    print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=8))


if __name__ == "__main__":
    print_profile()
