"""Gradient probes: what an error inside the model does to its output, to first order.

Back-propagate a random ±1 tensor v from the output. For an error e at a tensor whose gradient is g, ⟨g, e⟩²
is an unbiased estimate of the squared output error that e causes. One backward pass serves every tensor,
and each sample of a batch gives an estimate of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from qdqlint.worker.compare.tensors import SEED_OFFSET

_ESTIMATES = 64
"""Samples × probes to aim for. The standard error of a share is then about a sixth of it."""
_MOST_PROBES = 8
_EXACT_UP_TO = 4
"""Outputs of so few values per sample get as many orthogonal probes, which leaves no variance."""


def tracked(value: Tensor) -> tuple[Tensor, GradientEdge]:
    """A stand-in for `value` with a gradient of its own, and the handle by which to ask for it."""
    alias = value.view_as(value) if value.requires_grad else value.detach().requires_grad_().clone()
    return alias, get_gradient_edge(alias)


class Probes:
    """The probes of one batch. `counted` gives, for an output, the positions that count, if not all do."""

    def __init__(
        self, outputs: Mapping[str, Tensor], counted: Mapping[str, Tensor], batches: int, seed: int
    ) -> None:
        first = next(iter(outputs.values()))
        self.samples = len(first) if first.dim() > 1 else 1
        self._outputs = {name: output for name, output in outputs.items() if output.requires_grad}
        self._counted = counted
        self._seed = seed
        width = -(-sum(output.numel() for output in outputs.values()) // self.samples)
        wanted = width if width <= _EXACT_UP_TO else -(-_ESTIMATES // (batches * self.samples))
        self.count = min(_MOST_PROBES, 1 << (wanted - 1).bit_length())

    def gradients(self, edges: Sequence[GradientEdge]) -> Iterator[Sequence[Tensor | None]]:
        """For each probe, the gradient at each edge: None where no gradient gets there."""
        if not self._outputs or not edges:
            return
        generator = torch.Generator().manual_seed(2 * SEED_OFFSET + self._seed)
        signs = [self._signs(name, generator) for name in self._outputs]
        inputs: Any = edges
        for probe in range(self.count):
            directions = [sign * _walsh(probe, self.count, sign) for sign in signs]
            last = probe == self.count - 1
            yield torch.autograd.grad(
                list(self._outputs.values()), inputs, directions, retain_graph=not last, allow_unused=True
            )

    def project(self, gradient: Tensor, error: Tensor) -> Tensor:
        """⟨g, e⟩ for each sample, scaled so that the squares of all probes add up to the estimate."""
        rows = self.samples if error.dim() and len(error) % self.samples == 0 else 1
        products = gradient.float() * error
        sums = products.sum(tuple(range(1, error.dim()))) if error.dim() > 1 else products
        return sums.reshape(rows, -1).sum(1, dtype=torch.float64) / self.count**0.5

    def _signs(self, name: str, generator: torch.Generator) -> Tensor:
        output = self._outputs[name]
        signs = (torch.randint(2, output.shape, generator=generator, dtype=torch.int8) * 2 - 1).to(output)
        return signs * self._counted[name] if name in self._counted else signs


def _walsh(row: int, order: int, like: Tensor) -> Tensor:
    """A row of the Hadamard matrix, tiled to the shape of `like`."""
    pattern = torch.tensor([(-1) ** (row & column).bit_count() for column in range(order)]).to(like)
    return pattern.repeat(-(-like.numel() // order))[: like.numel()].view(like.shape)
