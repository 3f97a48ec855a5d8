"""A save in an editor, with a pretrained ResNet-50 in the place of the example's model."""

from benchmarks.performance.example import save_row
from benchmarks.performance.row import Row


def rows() -> list[Row]:
    return [save_row("Save after a config edit of a ResNet-50, to new diagnostics", "resnet50.a1_in1k")]
