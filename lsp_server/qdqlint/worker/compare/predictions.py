"""What a language model predicts: KL divergence, agreement and perplexity, over the real tokens."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qdqlint.report import Output
from qdqlint.worker.compare.devices import in_float64

LARGE_VOCABULARY = 4096
_LOGITS_AT_ONCE = 1 << 19
_LEAST_IN_FLOAT32 = 1e-3
"""float32 gives a divergence to about 1e-6 nats, in a third of the time."""
_MOST_NATS = 700.0
"""A perplexity beyond this exponent is no float."""


@dataclass
class PredictionSums:
    """Sums over the positions of the batches so far, in nats."""

    batches: int = 0
    positions: float = 0.0
    agreeing: float = 0.0
    divergence: float = 0.0
    targets: float = 0.0
    """The positions whose right token is known."""
    float_surprisal: float = 0.0
    surprisal: float = 0.0

    def add(self, reference: Tensor, other: Tensor, targets: Tensor | None = None) -> Tensor:
        """Takes the logits of both models. A position counts unless all its reference logits are masked.

        Returns three rows over the positions: whether each counts, whether it agrees, and its divergence.
        """
        rows = max(1, _LOGITS_AT_ONCE // reference.shape[-1])
        if targets is None:
            targets = torch.full(reference.shape[:-1], -1, device=reference.device)
        chunks = (each.detach().flatten(0, -2).split(rows) for each in (reference, other, targets[..., None]))
        terms = torch.cat(list(map(_terms_of, *chunks)), dim=1)
        self.merge(PredictionSums(1, *terms.sum(1).tolist()))
        return terms[:3]

    def merge(self, other: PredictionSums) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    def attach(self, output: Output) -> Output:
        def perplexity(nats: float) -> float | None:
            return math.exp(min(nats / self.targets, _MOST_NATS)) if self.targets else None

        if not self.positions:
            return output
        return dataclasses.replace(
            output,
            kl_divergence=self.divergence / self.positions,
            next_token_agreement=self.agreeing / self.positions,
            perplexity=perplexity(self.surprisal),
            float_perplexity=perplexity(self.float_surprisal),
        )


def total_divergence(reference: Tensor, other: Tensor) -> float:
    sums = PredictionSums()
    sums.add(reference, other)
    return sums.divergence


def _terms_of(reference: Tensor, other: Tensor, targets: Tensor) -> Tensor:
    if reference.is_cpu and reference.shape[1] >= LARGE_VOCABULARY:
        terms = _terms_in_dtype(reference.float(), other.float(), targets)
        if terms[2].sum() > _LEAST_IN_FLOAT32 * terms[0].sum():
            return in_float64(terms)
    return _terms_in_dtype(in_float64(reference), in_float64(other), targets)


def _terms_in_dtype(reference: Tensor, other: Tensor, targets: Tensor) -> Tensor:
    p, q = reference.log_softmax(1), other.log_softmax(1)
    (likeliest, token), targets = p.max(1), targets.to(p.device)
    is_real = likeliest.isfinite()
    agreeing = is_real & (token == q.max(1).indices)
    products = (p - q).mul_(p.exp())
    divergence = products.sum(1)
    if not (divergence.is_cpu and divergence.isfinite().all()):
        divergence = products.where(p.isfinite(), 0).sum(1)
    is_known = is_real & (targets[:, 0] >= 0)
    surprisals = (-each.gather(1, targets.clamp(min=0))[:, 0].where(is_known, 0) for each in (p, q))
    return torch.stack([is_real, agreeing, divergence.clamp(min=0), is_known, *surprisals])
