"""How the errors of a small model's layers add up or cancel at its output."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CrossTerms:
    """Each move alone gives the output an error. A plan's loss is the squared length of their sum."""

    moves: tuple[tuple[str, str | None], ...]
    """A layer, and the key of one of its formats. None stands for the present one."""
    products: tuple[tuple[float, ...], ...]
    """The inner products of those errors. A row ends at the diagonal."""
