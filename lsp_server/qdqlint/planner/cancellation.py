"""Plans for a small model, whose layers' errors are known to reinforce or cancel each other."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

from qdqlint.planner.moves import Move
from qdqlint.planner.table import Row
from qdqlint.report.cross_terms import CrossTerms

_STEPS = 20_000
_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 0.5, 0.005
"""As parts of the loss."""


class QuadraticLoss:
    """The loss of a choice of one move for each row, as a part of the present loss."""

    def __init__(self, terms: CrossTerms) -> None:
        self._products = terms.products
        self._indices = {move: index for index, move in enumerate(terms.moves)}
        self._present = (
            self._energy([index for (_, key), index in self._indices.items() if key is None]) or 1.0
        )

    def of(self, formats: dict[str, str]) -> float | None:
        """`formats` has the key of each layer that changes. None if one of them is no format."""
        names = (name for name, key in self._indices if key is None)
        indices = [self._indices.get((name, formats.get(name))) for name in names]
        known = [index for index in indices if index is not None]
        return self._energy(known) / self._present if len(known) == len(indices) else None

    def best_moves(self, rows: Sequence[Row], start: Sequence[Move], most_bytes: float) -> list[Move]:
        """Simulated annealing from `start`. A step changes two rows, so that one can pay for the other."""
        choices = [[move for move in row.moves if self._terms_of(row, move) is not None] for row in rows]
        if any(move not in each for move, each in zip(start, choices, strict=True)):
            return list(start)
        terms = [
            [self._terms_of(row, move) or [] for move in each]
            for row, each in zip(rows, choices, strict=True)
        ]

        def energy(chosen: list[int]) -> float:
            return self._energy([index for each, at in zip(terms, chosen, strict=True) for index in each[at]])

        draw, open_rows = random.Random(0), [index for index, each in enumerate(choices) if len(each) > 1]
        now = [each.index(move) for move, each in zip(start, choices, strict=True)]
        best, least = now, (loss := energy(now))
        for step in range(_STEPS if open_rows else 0):
            other = list(now)
            for row in draw.choices(open_rows, k=2):
                other[row] = draw.randrange(len(choices[row]))
            if sum(each[at].bytes for each, at in zip(choices, other, strict=True)) > most_bytes:
                continue
            temperature = _FIRST_TEMPERATURE * (_LAST_TEMPERATURE / _FIRST_TEMPERATURE) ** (step / _STEPS)
            if (found := energy(other)) <= loss * (1 - temperature * math.log(1 - draw.random())):
                now, loss = other, found
                best, least = (now, loss) if loss < least else (best, least)
        return [each[at] for each, at in zip(choices, best, strict=True)]

    def _terms_of(self, row: Row, move: Move) -> list[int] | None:
        measured = [name for name in row.layers if (name, None) in self._indices]
        if move.activation_key or any((name, move.weight_key) not in self._indices for name in measured):
            return None
        return [self._indices[name, move.weight_key] for name in measured]

    def _energy(self, indices: Sequence[int]) -> float:
        ordered, products = sorted(indices), self._products
        crossed = sum(products[i][j] for at, i in enumerate(ordered) for j in ordered[:at])
        return sum(products[i][i] for i in ordered) + 2 * crossed
