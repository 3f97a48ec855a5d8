"""Our own cost for a deep stack of linear layers, and for one ten times as deep."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.performance.contest import Converted
from benchmarks.performance.forked import Cost, cost_of
from benchmarks.performance.row import Row

_WIDTH = 128


class Block(nn.Module):
    """Two layers: a linear one with its ReLU, and an addition."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(_WIDTH, _WIDTH)
        nn.init.normal_(self.linear.weight, std=0.1 / _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear(x).relu()


def _cost(layers: int) -> Cost:
    torch.manual_seed(0)
    batches = list(torch.randn(4, 4, 32, _WIDTH))
    converted = Converted(nn.Sequential(*(Block() for _ in range(layers // 2))), batches)
    return cost_of(partial(converted.analyze, batches))


def rows() -> list[Row]:
    few, many = _cost(100), _cost(1000)
    time, memory = many.cpu_s / few.cpu_s, many.added_mb / few.added_mb
    what = "1,000 layers against 100"
    return [
        Row(f"{what}: time", f"{many.cpu_s:.1f} s; {few.cpu_s:.2f} s", f"{time:.1f}×", "12×", time <= 12),
        Row(
            f"{what}: added memory",
            f"{many.added_mb:.0f} MB; {few.added_mb:.0f} MB",
            f"{memory:.1f}×",
            "12×",
            memory <= 12,
        ),
    ]
