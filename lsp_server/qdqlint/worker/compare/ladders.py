"""Scores many formats of a weight without running its layer.

Rounding errors of different weights are nearly independent. So an error dW costs Σ H ∘ dW² at the output,
where H[o, i] = Σ g[t, o]² x[t, i]² over the positions t, x is the layer's input, and g a probe's gradient at
its output. H is close to the product of its row sums and its column sums, which are all that is kept.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from qdqlint.report import QParams
from qdqlint.report.output import Loss
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.model_pair import Call, Ladder

Metric = Literal["local", "squared-error", "kl"]
METRICS: tuple[Metric, ...] = ("local", "squared-error", "kl")
_SAMPLED_VALUES = 1 << 16
_LEAST_ROWS = 64


@dataclass
class Sensitivity:
    """What an error costs in each row and in each column of a matrix. The first dimension is `METRICS`."""

    rows: Tensor
    columns: Tensor

    def __add__(self, other: Sensitivity) -> Sensitivity:
        return Sensitivity(self.rows + other.rows.to(self.rows), self.columns + other.columns.to(self.rows))

    def to(self, device: torch.device | str) -> Sensitivity:
        return Sensitivity(self.rows.to(device), self.columns.to(device))


class LadderSums:
    """Collects one layer's calls, and then gives the scores of its formats."""

    def __init__(self) -> None:
        self._sensitivity: Sensitivity | None = None
        self._looked_up: Tensor | None = None
        """The scores of an embedding, which are taken call by call."""

    def add(self, ladder: Ladder, op: str, call: Call, gradients: Mapping[Loss, Sequence[Tensor]]) -> None:
        dim = 1 - len(ladder.shape) if op.startswith("conv") else -1
        output = _by_position(call.output, dim)
        # A fused ReLU passes no error where it gives zero.
        passes = (output != 0).float()
        squares = {loss: sum(_squares(x, dim) for x in found) * passes for loss, found in gradients.items()}
        energies = torch.stack([passes, *(squares.get(loss, passes) for loss in ("squared-error", "kl"))])
        if op == "embedding" and call.alone and output.shape[1] == ladder.shape[1]:
            columns = energies.sum(1)
            looked_up = Sensitivity(energies.sum(2), columns / columns.sum(1, keepdim=True).clamp(min=1e-30))
            found = _scores(ladder, output, _by_position(call.alone(), dim), looked_up)
            self._looked_up = found if self._looked_up is None else self._looked_up + found
        else:
            own = _sensitivity(ladder, op, energies, _squares(call.inputs[0], dim) if call.inputs else None)
            self._sensitivity = own if self._sensitivity is None else self._sensitivity + own

    def on_the_host(self) -> LadderSums:
        self._sensitivity = self._sensitivity and self._sensitivity.to("cpu")
        return self

    def merge(self, other: LadderSums) -> None:
        for name in ("_sensitivity", "_looked_up"):
            own, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, theirs if own is None else own if theirs is None else own + theirs)

    def ratios(self, ladder: Ladder) -> list[dict[Metric, float]] | None:
        """Each format's error over that of the stored weight. None if that is exact, or not finite."""
        scores = self._looked_up
        if self._sensitivity:
            weight = ladder.weight
            value, stored = (x().movedim(weight.site.channel_dim, 0) for x in (weight.value, weight.stored))
            scores = _scores(ladder, value.flatten(1), stored.flatten(1), self._sensitivity.to(value.device))
        if scores is None or not (scores[0, 0] > 0 and scores[:, 0].isfinite().all()):
            return None
        # Where no gradient reaches the layer, its local error stands in.
        scores = scores.where((scores[0] > 0) & scores.isfinite().all(0), scores[:, :1])
        return [dict(zip(METRICS, row, strict=True)) for row in (scores[1:] / scores[0]).tolist()]


def _by_position(tensor: Tensor, channel_dim: int) -> Tensor:
    """As positions × channels."""
    moved = tensor.movedim(channel_dim, -1)
    return moved.reshape(-1, moved.shape[-1])


def _squares(tensor: Tensor, channel_dim: int) -> Tensor:
    return _by_position(tensor, channel_dim).float().square().nan_to_num_(0, 0, 0)


def _sensitivity(ladder: Ladder, op: str, gradients: Tensor, inputs: Tensor | None) -> Sensitivity:
    """From the squares of both. An op that is neither linear nor a plain convolution counts all alike."""
    height, fan_in = ladder.shape[:2]
    width = ladder.shape[1:].numel()
    if inputs is not None and gradients.shape[2] == height:
        if op == "linear" and inputs.shape == (gradients.shape[1], width):
            return Sensitivity(inputs.sum(1) @ gradients, gradients.sum(2) @ inputs)
        groups, rest = divmod(inputs.shape[1], fan_in)
        if op.startswith("conv") and "transpose" not in op and not rest and not height % groups:
            by_group = inputs.mean(0).view(groups, fan_in)
            rows = gradients.sum(1) * by_group.sum(1).repeat_interleave(height // groups)
            columns = by_group.sum(0).repeat_interleave(width // fan_in)
            return Sensitivity(rows, columns.repeat(len(METRICS), 1))
    return Sensitivity(gradients.new_ones(len(METRICS), height), gradients.new_ones(len(METRICS), width))


def _scores(ladder: Ladder, value: Tensor, stored: Tensor, sensitivity: Sensitivity) -> Tensor:
    """A row for the stored weight and one for each format, with a column for each metric."""
    rows, counts = _sampled_rows(value, sensitivity.rows)
    exact, costs = value[rows].float(), sensitivity.rows[:, rows] * counts
    columns = sensitivity.columns / sensitivity.columns.amax(1, keepdim=True).clamp(min=1e-30)

    def by_row(rounded: Tensor) -> Tensor:
        return columns @ rounded.to(value.dtype).float().sub_(exact).square_().T

    grids = (each.weight for each in ladder.formats if each.weight)
    found = [by_row(stored[rows]), *map(by_row, roundings(exact, grids, ladder.least_scale))]
    return (in_float64(torch.stack(found)) * in_float64(costs)).sum(2).cpu()


def _sampled_rows(value: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows of a large matrix, chosen by their likely part in the error, and what each stands for."""
    count = max(_LEAST_ROWS, _SAMPLED_VALUES // value.shape[1])
    if len(value) <= 2 * count:
        return torch.arange(len(value), device=value.device), costs.new_ones(len(value))
    # Under one scale for the whole tensor, a small row has as much error as any other.
    energies = torch.linalg.vector_norm(value, dim=1).float().square()
    parts = costs * (energies + energies.mean() / 4)
    chances = (parts / parts.sum(1, keepdim=True)).nan_to_num_(0, 0, 0).sum(0) + 1e-12
    chances /= chances.sum()
    marks = (torch.arange(count, device=value.device, dtype=chances.dtype) + 0.5) / count
    hits = torch.searchsorted(chances.cumsum(0), marks).clamp_(max=len(value) - 1)
    rows, counts = hits.unique_consecutive(return_counts=True)
    return rows, counts / (count * chances[rows])


def roundings(rows: Tensor, grids: Iterable[QParams], least_scale: float) -> Iterator[Tensor]:
    """The rows under each min-max grid of signed integers. Grids of one group size share their ranges."""
    ranges: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
    for grid in grids:
        assert grid.quant_min is not None
        assert grid.quant_max is not None
        groups = rows.reshape(-1, width := grid.group_size or rows.shape[1])
        if width not in ranges:
            low, high = groups.amin(1, keepdim=True).clamp_(max=0), groups.amax(1, keepdim=True).clamp_(min=0)
            ranges[width] = low, high - low, 2 * torch.maximum(-low, high)
        low, span, symmetric_span = ranges[width]
        steps = grid.quant_max - grid.quant_min
        scale = ((symmetric_span if grid.symmetric else span) / steps).clamp_(min=least_scale)
        integers = (groups * scale.reciprocal()).round_()
        if grid.symmetric:
            integers.clamp_(grid.quant_min, grid.quant_max)
        else:
            lowest = (low / scale).round_()
            integers.sub_(lowest).clamp_(0, steps).add_(lowest)
        yield integers.mul_(scale).view(rows.shape)
