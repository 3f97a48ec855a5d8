"""The two ways to measure what quantization does to a model's output."""

from __future__ import annotations

from dataclasses import dataclass

from qdqlint.report.output import Loss


@dataclass(frozen=True, slots=True)
class Losses:
    """A figure for each loss. None where it was not measured, like the KL of a model without logits."""

    squared_error: float | None = None
    kl: float | None = None

    def of(self, loss: Loss) -> float | None:
        return self.kl if loss == "kl" else self.squared_error
