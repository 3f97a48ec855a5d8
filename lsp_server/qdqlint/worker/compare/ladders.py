"""Scores many formats of a weight by its sensitivity, without running its layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Literal

import torch
from torch import Tensor

from qdqlint.report import Layer, QParams
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.model_pair import Call, Ladder
from qdqlint.worker.compare.sensitivity import Sensitivity, by_position, of_call, of_lookup, uniform

Metric = Literal["local", "squared-error", "kl"]
METRICS: tuple[Metric, ...] = ("local", "squared-error", "kl")
_SAMPLED_VALUES = 1 << 16
_LEAST_ROWS = 64


class LadderSums:
    """Collects one layer's calls, and then gives the scores of its formats."""

    def __init__(self) -> None:
        self._sensitivity: Sensitivity | None = None
        self._looked_up: Tensor | None = None
        """The scores of an embedding, which are taken call by call."""

    def add(
        self, ladder: Ladder, layer: Layer, call: Call, gradients: Mapping[Metric, Sequence[Tensor]]
    ) -> None:
        """Adds to the metrics that are named. A call's probes may so be added one at a time."""
        if layer.fused:  # A ReLU passes no error where it gives zero.
            gradients = {loss: [x * (call.output != 0) for x in found] for loss, found in gradients.items()}
        by_metric, places = list(gradients.values()), list(map(METRICS.index, gradients))
        if layer.op == "embedding" and call.alone and call.output.shape[-1] == ladder.shape[1]:
            # Its outputs are the rows that count.
            looked_up = of_lookup(call.output, by_metric).placed(places, len(METRICS))
            found = _scores(ladder, by_position(call.output), by_position(call.alone()), looked_up)
            self._looked_up = found if self._looked_up is None else self._looked_up + found
        else:
            own = of_call(layer.op, ladder.shape, call, by_metric).placed(places, len(METRICS))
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
        if scores is None:
            weight = ladder.weight
            value, stored = (x().movedim(weight.site.channel_dim, 0) for x in (weight.value, weight.stored))
            # The batches may not have reached the layer, as with an expert of a mixture.
            sensitivity = self._sensitivity or uniform(ladder.shape, len(METRICS), value.device)
            scores = _scores(ladder, value.flatten(1), stored.flatten(1), sensitivity.to(value.device))
        if not (scores[0, 0] > 0 and scores[:, 0].isfinite().all()):
            return None
        # Where no gradient reaches the layer, its local error stands in.
        scores = scores.where((scores[0] > 0) & scores.isfinite().all(0), scores[:, :1])
        # GPTQ adds errors that cancel between columns, which no score sees. It would serve any format alike.
        now = scores[[0, *_like_the_stored(ladder)]]
        now = now.where(now > 0, scores[0]).amin(0)
        return [dict(zip(METRICS, row, strict=True)) for row in (scores[1:] / now).tolist()]


def reduced_for_scores(layer: Layer, call: Call) -> Call:
    """Without the tensors that `LadderSums.add` does not read. Of most outputs it needs only the shape."""
    if layer.fused or layer.op == "embedding" or call.output.is_nested:
        return call
    return Call(call.layer, call.inputs, call.output.new_zeros(()).expand(call.output.shape))


def _like_the_stored(ladder: Ladder) -> Iterator[int]:
    """The rows of the scores that are for the weight's present format."""
    fields = attrgetter("quant_min", "quant_max", "granularity", "group_size", "symmetric")
    present = fields(ladder.weight.site.qparams)
    return (row for row, x in enumerate(ladder.formats, 1) if x.weight and fields(x.weight) == present)


def _scores(ladder: Ladder, value: Tensor, stored: Tensor, sensitivity: Sensitivity) -> Tensor:
    """A row for the stored weight and one for each format, with a column for each metric."""
    rows, counts = _sampled_rows(value, sensitivity.rows)
    exact, costs = value[rows].float(), sensitivity.rows[:, rows] * counts
    columns = sensitivity.columns / sensitivity.columns.sum(1, keepdim=True).clamp(min=1e-30)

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
