"""Gradient probes: what an error inside the model does to its output, to first order.

Back-propagate a random ±1 tensor v from the output. For an error e at a tensor whose gradient is g, ⟨g, e⟩²
is an unbiased estimate of the squared output error that e causes. One backward pass serves every tensor,
and each sample of a batch gives an estimate of its own.

Much of a model's error lies along its output, and a random probe is worst where one direction dominates. So
one probe is the output itself, and the random ones are made orthogonal to it.

The errors of different channels are nearly independent. Squaring ⟨g, e⟩ channel by channel drops their cross
terms, which carry most of the variance and a little of the truth, so with few probes we go half of that way.

A small error δ of logits has the KL divergence ½·δᵀFδ, where F = diag(p) − ppᵀ is the Fisher metric of their
softmax p. So probes with the covariance ½F estimate that divergence in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from qdqlint.report.output import Loss
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.outputs import counted_positions
from qdqlint.worker.compare.tensors import SEED_OFFSET, Outputs

_ESTIMATES = 48
"""Samples × probes to aim for."""
_BY_CHANNEL_ESTIMATES = 32
"""What squaring by channel is worth, in estimates. The more there are, the less it counts."""
_MOST_BY_CHANNEL = 0.5
_MOST_PROBES = 8
_EXACT_UP_TO = 4
"""Outputs of so few values per sample get as many orthogonal probes, which leaves no variance."""
_MOST_SINGLE_DRAWS = 1 << 20
"""For a larger output, each random number gives eight signs."""
_FISHER_ESTIMATES = 32
_FISHER_BY_CHANNEL = 0.9
_FEWER_BESIDE_FISHER = 3
"""A language model's squared error ranks no layers, so it makes do with fewer probes."""


@dataclass(frozen=True)
class GradientListener:
    """Gets each probe's gradients at its own `edges`, from backward passes that run anyway."""

    edges: Sequence[GradientEdge | None]
    receive: Callable[[Sequence[Tensor | None]], None]


class Probes:
    """The directions that are back-propagated from the outputs of one batch.

    `counted` narrows outputs to some positions. By default, all count that are not masked.
    """

    def __init__(self, outputs: Outputs, batches: int, seed: int, counted: Outputs | None = None) -> None:
        first = next(iter(outputs.values()))
        self._samples = len(first) if first.dim() > 1 else 1
        self._outputs = {name: output for name, output in outputs.items() if output.requires_grad}
        self._counted = counted or counted_positions(outputs)
        self._seed = seed
        width = -(-sum(output.numel() for output in outputs.values()) // self._samples)
        self._is_exact = width <= _EXACT_UP_TO
        wanted = -(-_ESTIMATES // (batches * self._samples))
        self.count = 1 << (width - 1).bit_length() if self._is_exact else min(_MOST_PROBES, wanted)
        estimates = batches * self._samples * self.count
        self._by_channel = 0.0 if self._is_exact else min(_MOST_BY_CHANNEL, _BY_CHANNEL_ESTIMATES / estimates)

    def gradients(
        self, edges: Sequence[GradientEdge | None], keeps_graph: bool = False
    ) -> Iterator[list[Tensor | None]]:
        """For each probe, the gradient at each edge: None where no gradient gets there."""
        inputs: Any = [edge for edge in edges if edge is not None]
        if not self._outputs or not inputs:
            return
        generator = torch.Generator().manual_seed(2 * SEED_OFFSET + self._seed)
        by_output = [self._directions(name, generator) for name in self._outputs]
        outputs = list(self._outputs.values())
        for probe, rows in enumerate(zip(*by_output, strict=True), 1):
            directions = [row.view(like.shape).to(like) for row, like in zip(rows, outputs, strict=True)]
            retains = keeps_graph or probe < self.count
            found = list(torch.autograd.grad(outputs, inputs, directions, retains, allow_unused=True))[::-1]
            yield [None if edge is None else found.pop() for edge in edges]

    def project(self, gradient: Tensor, error: Tensor, channel_dim: int | None = None) -> Tensor:
        """⟨g, e⟩ as samples × channels. The squares of all probes add up to the estimate."""
        products = gradient.float() * error
        kept = channel_dim % error.dim() if channel_dim and error.dim() > 1 else 0
        summed = [dim for dim in range(1, error.dim()) if dim != kept]
        sums = products.sum(summed) if summed else products
        return sums.reshape(self._rows(error), -1, error.shape[kept] if kept else 1).sum(1)

    def energy(self, projections: Sequence[Tensor]) -> float:
        """One probe's part in the squared output error of some errors that act together."""
        projections = list(map(in_float64, projections))
        # They may cancel or reinforce each other, so they add up before they are squared.
        sums: dict[int, Tensor] = {}
        for projection in projections:
            sums[len(projection)] = sums.get(len(projection), 0) + projection.sum(1)
        whole = sum(total.square().sum().item() for total in sums.values())
        by_channel = sum(projection.square().sum().item() for projection in projections)
        return whole + self._by_channel * (by_channel - whole)

    def _rows(self, tensor: Tensor) -> int:
        return self._samples if tensor.dim() and len(tensor) % self._samples == 0 else 1

    def _directions(self, name: str, generator: torch.Generator) -> Iterator[Tensor]:
        """One output's part in each probe, with a row for each sample."""
        return self._orthogonal(name, generator, self.count)

    def _orthogonal(self, name: str, generator: torch.Generator, count: int) -> Iterator[Tensor]:
        output = self._outputs[name].detach().float()
        values = output.reshape(self._rows(output), -1)
        signs = _signs(values, generator)
        if name in self._counted:
            counted = self._counted[name].reshape(values.shape)
            values, signs = values.where(counted, 0), signs * counted
        deflates = count > 1 and not self._is_exact
        along = torch.nn.functional.normalize(values) if deflates else None
        if along is not None:
            yield along * _signs(along[:, :1], generator)
        count -= deflates
        for row in range(count):
            direction = signs * _walsh(row, signs) / count**0.5
            yield direction if along is None else direction - along * (direction * along).sum(1, keepdim=True)


class RoughProbe(Probes):
    """The output and one random probe in a single backward pass, which is as unbiased, but varies more."""

    def __init__(self, outputs: Outputs, seed: int) -> None:
        super().__init__(outputs, 1, seed)
        self.count, self._is_exact, self._by_channel = 1, False, _MOST_BY_CHANNEL

    def _directions(self, name: str, generator: torch.Generator) -> Iterator[Tensor]:
        along, across = self._orthogonal(name, generator, 2)
        yield along + across


class FisherProbes(Probes):
    """Probes of a language model's logits, whose energy is the KL divergence summed over the positions."""

    def __init__(self, logits: Tensor, batches: int, seed: int) -> None:
        super().__init__({"logits": logits}, batches, seed)
        self.count = min(_MOST_PROBES, -(-_FISHER_ESTIMATES // (batches * self._samples)))
        self._by_channel = _FISHER_BY_CHANNEL

    def _directions(self, name: str, generator: torch.Generator) -> Iterator[Tensor]:
        # A padded position has no softmax, and gets no gradient.
        roots = self._outputs[name].detach().float().softmax(-1).nan_to_num_(0).sqrt_().contiguous()
        for _ in range(self.count):
            signs = _signs(roots, generator)
            along = torch.linalg.vecdot(roots, signs)[..., None]
            yield signs.addcmul_(roots, along, value=-1).mul_(roots).div_((2 * self.count) ** 0.5)


def probes_for(outputs: Outputs, logits: str | None, batches: int, seed: int) -> dict[Loss, Probes]:
    """Those of each loss that the outputs have. `logits` names a language model's."""
    if logits is None:
        return {"squared-error": Probes(outputs, batches, seed)} if outputs else {}
    squared = Probes(outputs, batches * _FEWER_BESIDE_FISHER, seed)
    return {"squared-error": squared, "kl": FisherProbes(outputs[logits], batches, seed)}


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the CPU, so that every device gets the same."""
    if like.numel() > _MOST_SINGLE_DRAWS:
        draws = torch.randint(256, (-(-like.numel() // 8),), generator=generator, device="cpu")
        by_byte = ((torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu")) & 1) * 2 - 1
        return (
            by_byte.to(like).index_select(0, draws.to(like.device)).flatten()[: like.numel()].view(like.shape)
        )
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return (bits * 2 - 1).to(like)


def _walsh(row: int, like: Tensor) -> Tensor:
    """A row of the Hadamard matrix, tiled to the shape of `like`."""
    pattern = like.new_tensor([(-1) ** (row & column).bit_count() for column in range(_MOST_PROBES)])
    return pattern.repeat(-(-like.numel() // _MOST_PROBES))[: like.numel()].view(like.shape)
