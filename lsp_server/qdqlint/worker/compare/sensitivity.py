"""What an error in each value of a weight costs at the model's output.

Rounding errors of different values are nearly independent. So an error dW costs Σ H ∘ dW², where H is the
square of a probe's gradient at the weight. With x the layer's input and g the gradient at its output, H[o, i]
is about Σ g[t, o]² x[t, i]² over the positions t. Only its row sums and its column sums are kept.

What all positions of a sample have in common adds up before it is squared. It may cancel, as in the keys of
an attention, or dominate. So a linear layer's mean input counts as a position of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Size, Tensor

from qdqlint.worker.compare.model_pair import Call

_Gradients = Sequence[Tensor]
"""One for each probe of a loss. With none, every output counts alike, which gives the local error."""


@dataclass
class Sensitivity:
    """The cost in each row and in each column of a matrix. The first dimension of both is the metric."""

    rows: Tensor
    columns: Tensor

    def __add__(self, other: Sensitivity) -> Sensitivity:
        return Sensitivity(self.rows + other.rows.to(self.rows), self.columns + other.columns.to(self.rows))

    def to(self, device: torch.device | str) -> Sensitivity:
        return Sensitivity(self.rows.to(device), self.columns.to(device))

    def placed(self, places: Sequence[int], metrics: int) -> Sensitivity:
        """With its metrics at these places among that many, and zeros for the others."""
        if list(places) == list(range(metrics)):
            return self

        def padded(costs: Tensor) -> Tensor:
            own = dict(zip(places, costs, strict=True))
            return torch.stack([own[x] if x in own else torch.zeros_like(costs[0]) for x in range(metrics)])

        return Sensitivity(padded(self.rows), padded(self.columns))


def of_call(op: str, shape: Size, call: Call, by_metric: Sequence[_Gradients]) -> Sensitivity:
    """In an op that is neither linear nor a plain convolution, all values of the weight count alike."""
    (height, fan_in), output = shape[:2], call.output
    x = call.inputs[0].float().nan_to_num(0, 0, 0) if call.inputs else None
    if (
        x is not None
        and op == "linear"
        and (*x.shape, height) == (*output.shape[:-1], fan_in, output.shape[-1])
    ):
        return _of_linear(x, height, by_metric)
    if x is not None and op in ("conv1d", "conv2d", "conv3d"):
        return _of_convolution(x, shape, by_metric)
    return uniform(shape, len(by_metric), output.device)


def uniform(shape: Size, metrics: int, device: torch.device) -> Sensitivity:
    sizes = shape[0], shape[1:].numel()
    return Sensitivity(*(torch.ones(metrics, size, dtype=torch.float32, device=device) for size in sizes))


def of_lookup(output: Tensor, by_metric: Sequence[_Gradients]) -> Sensitivity:
    """That of the matrix of the rows that an embedding has put out."""
    squares = (_squares(each) if each else torch.ones_like(by_position(output)).float() for each in by_metric)
    return _stacked((each.sum(1), each.sum(0)) for each in squares)


def by_position(tensor: Tensor, channel_dim: int = -1) -> Tensor:
    """As positions × channels."""
    moved = tensor.movedim(channel_dim, -1)
    return moved.reshape(-1, moved.shape[-1])


def _of_linear(x: Tensor, height: int, by_metric: Sequence[_Gradients]) -> Sensitivity:
    x = x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1])
    samples, positions, _ = x.shape
    mean = x.mean(1, keepdim=True)
    varying, common = by_position(x - mean).square_(), by_position(mean).square()

    def sums(gradients: _Gradients) -> tuple[Tensor, Tensor]:
        if not gradients:
            columns = varying.sum(0) + positions * common.sum(0)
            return columns.sum().expand(height), columns * height
        own = _squares(gradients)
        whole = _squares([each.reshape(samples, positions, height).float().sum(1) for each in gradients])
        return varying.sum(1) @ own + common.sum(1) @ whole, own.sum(1) @ varying + whole.sum(1) @ common

    return _stacked(map(sums, by_metric))


def _of_convolution(x: Tensor, shape: Size, by_metric: Sequence[_Gradients]) -> Sensitivity:
    channel_dim = 1 - len(shape)
    by_group = _squares([x], channel_dim).mean(0).view(-1, shape[1])
    rows = by_group.sum(1).repeat_interleave(shape[0] // len(by_group))
    columns = by_group.sum(0).repeat_interleave(shape[2:].numel())
    return _stacked(
        (rows * _squares(each, channel_dim).sum(0) if each else rows, columns) for each in by_metric
    )


def _squares(tensors: Sequence[Tensor], channel_dim: int = -1) -> Tensor:
    first, *others = (by_position(each, channel_dim).float() for each in tensors)
    squares = first.square()
    for each in others:
        squares.addcmul_(each, each)
    return squares.nan_to_num_(0, 0, 0)


def _stacked(by_metric: Iterable[tuple[Tensor, Tensor]]) -> Sensitivity:
    return Sensitivity(*map(torch.stack, zip(*by_metric, strict=True)))
