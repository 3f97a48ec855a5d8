"""Solves a table so that few rules say the result. A rule gives one config to the layers of one pattern."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qdqlint.planner import knapsack
from qdqlint.planner.moves import Move
from qdqlint.planner.table import Row
from qdqlint.report.candidate import Keys

Rule = tuple[str, Keys]
_READABLE_RULES = 10
_OVER_READABLE = 4.0
"""How much more a rule may cost to drop while there are more than a person would read."""
_QUICK_CORE = 6


@dataclass(frozen=True)
class Objective:
    """A knapsack's terms. Values are in dB, so that the price of a rule means the same in each."""

    item: Callable[[Move], knapsack.Item]
    capacity: float
    rule_db: float
    """A rule that saves less than this is dropped."""
    slack_db: float
    """The most that the dropped rules may have saved together."""


def solve_rows(rows: Sequence[Row], objective: Objective, core: int = _QUICK_CORE) -> list[Move] | None:
    """The best move of each row, however many rules that takes."""
    solution = knapsack.solve(
        [list(map(objective.item, row.moves)) for row in rows], objective.capacity, core
    )
    if not solution:
        return None
    return [row.moves[index] for row, index in zip(rows, solution.chosen, strict=True)]


class Shortener:
    """Drops the rules that save least, for as long as that costs next to nothing."""

    def __init__(self, rows: Sequence[Row], objective: Objective) -> None:
        self._rows = rows
        self._objective = objective
        self._items = [list(map(objective.item, row.moves)) for row in rows]
        self._rules = [
            [(pattern, move.keys) for move in row.moves] for row in rows for pattern in [row.pattern]
        ]

    def moves(self) -> list[Move] | None:
        if not (solution := self._solve({rule for rules in self._rules for rule in rules[1:]})):
            return None
        objective, best_value = self._objective, solution.value
        kept: set[Rule] = set()
        allowed = self._used(solution)
        while allowed:
            is_long = len(allowed) > _READABLE_RULES
            price = objective.rule_db * (_OVER_READABLE if is_long else 1)
            savings = self._savings(solution, allowed)
            cheap = sorted(
                (rule for rule in allowed - kept if savings[rule] < price), key=lambda x: (savings[x], x)
            )
            if not (dropped := set(cheap[: max(1, (len(allowed) - _READABLE_RULES) // 4)])):
                break
            shorter = self._solve(allowed - dropped)
            most = solution.value + price * len(dropped)
            if shorter and shorter.value <= (most if is_long else min(most, best_value + objective.slack_db)):
                solution, allowed = shorter, self._used(shorter)
            else:
                kept |= dropped
        exact = self._solve(allowed, core=24)
        solution = exact if exact and exact.value < solution.value else solution
        return [row.moves[index] for row, index in zip(self._rows, solution.chosen, strict=True)]

    def _choices(self, row: int, allowed: set[Rule]) -> list[int]:
        return [index for index, rule in enumerate(self._rules[row]) if not index or rule in allowed]

    def _solve(self, allowed: set[Rule], core: int = _QUICK_CORE) -> knapsack.Solution | None:
        choices = [self._choices(row, allowed) for row in range(len(self._rows))]
        groups = [[items[index] for index in each] for items, each in zip(self._items, choices, strict=True)]
        if not (found := knapsack.solve(groups, self._objective.capacity, core)):
            return None
        chosen = [each[index] for each, index in zip(choices, found.chosen, strict=True)]
        return knapsack.Solution(chosen, found.value, found.price)

    def _used(self, solution: knapsack.Solution) -> set[Rule]:
        return {rules[index] for rules, index in zip(self._rules, solution.chosen, strict=True) if index}

    def _savings(self, solution: knapsack.Solution, allowed: set[Rule]) -> dict[Rule, float]:
        """For each rule, what its rows would lose by their next best moves, with weight at its price."""
        savings: dict[Rule, float] = defaultdict(float)
        for row, chosen in enumerate(solution.chosen):
            if chosen:
                costs = [value + solution.price * weight for weight, value in self._items[row]]
                others = (costs[index] for index in self._choices(row, allowed) if index != chosen)
                savings[self._rules[row][chosen]] += min(others, default=math.inf) - costs[chosen]
        return savings
