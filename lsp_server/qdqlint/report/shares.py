"""The layers' shares of a loss."""

from __future__ import annotations

from collections.abc import Sequence

from qdqlint.report.layer import Layer
from qdqlint.report.output import Loss, Output


def impact_shares(layers: Sequence[Layer], output: Output, loss: Loss) -> list[float | None]:
    """`loss` is the output's own, or squared error, which is measured for every model."""
    if loss == output.loss:
        return [layer.impact for layer in layers]
    noises = [layer.alone_loss(loss) for layer in layers]
    whole = sum(filter(None, noises))
    return [noise and noise / whole for noise in noises]
