"""The output's error input by input, from which the uncertainty of a figure follows."""

from __future__ import annotations

from dataclasses import dataclass

from qdqlint.report.output import Loss


@dataclass(frozen=True, slots=True)
class Sample:
    """The sums of one row of a batch, or of several where there are many."""

    rows: int = 1
    signal: float = 0.0
    noise: float = 0.0
    predictions: float = 0.0
    """The classes or the next tokens that were predicted."""
    agreeing: float = 0.0
    divergence: float = 0.0
    """KL, summed over the predictions of a language model."""
    is_held_back: bool = False
    """Whether no plan is chosen on it."""
    is_fitted: bool = False
    """Whether a repair was fitted to it."""
    place: tuple[int, int] = (0, 0)
    """The seed of its batch and its first row, by which another run finds the same sample."""

    def loss(self, kind: Loss) -> float:
        return self.divergence if kind == "kl" else self.noise
