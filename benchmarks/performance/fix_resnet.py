"""The time of `fix` on a ResNet-18 with per-tensor weights."""

from benchmarks.performance.fixing import rows_of
from benchmarks.performance.row import Row


def rows() -> list[Row]:
    return rows_of("resnet18_per_tensor")
