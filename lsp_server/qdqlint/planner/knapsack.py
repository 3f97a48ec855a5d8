"""The multiple-choice knapsack: one item of each group, for the least value within a total weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

Item = tuple[float, float]
"""A weight and a value."""
_MOST_STATES = 512


@dataclass(frozen=True)
class Solution:
    """The index of each group's item."""

    chosen: list[int]
    value: float
    price: float
    """The value that one more unit of weight would save."""


def solve(groups: Sequence[Sequence[Item]], capacity: float, core: int = 24) -> Solution | None:
    """None if even the lightest items weigh too much.

    It takes the best steps first, as the linear relaxation does. Only the `core` groups whose choice is the
    closest call are then searched exactly, so with no more groups than that the result is the optimum.
    """
    fronts = [_pareto_front(items) for items in groups]
    chosen = [front[0] for front in fronts]
    room = capacity - sum(items[index][0] for items, index in zip(groups, chosen, strict=True))
    if room < 0:
        return None
    price = 0.0
    steps = [
        (_saving(items[start], items[end]), group, start, end)
        for group, items in enumerate(groups)
        for start, end in pairwise(_convex_hull(items, fronts[group]))
    ]
    for saving, group, start, end in sorted(steps, key=lambda step: -step[0]):
        added = groups[group][end][0] - groups[group][start][0]
        if chosen[group] == start and added <= room:
            chosen[group], room = end, room - added
        else:
            price = max(price, saving)

    def doubt(group: int) -> float:
        costs = sorted(groups[group][index][1] + price * groups[group][index][0] for index in fronts[group])
        return costs[1] - costs[0]

    if price and core:
        doubtful = sorted((group for group, front in enumerate(fronts) if len(front) > 1), key=doubt)[:core]
        room += sum(groups[group][chosen[group]][0] for group in doubtful)
        value, exact = _search([[(*groups[g][index], index) for index in fronts[g]] for g in doubtful], room)
        if value < sum(groups[group][chosen[group]][1] for group in doubtful):
            for group, index in zip(doubtful, exact, strict=True):
                chosen[group] = index
    return Solution(chosen, sum(items[index][1] for items, index in zip(groups, chosen, strict=True)), price)


def _saving(lighter: Item, heavier: Item) -> float:
    return (lighter[1] - heavier[1]) / (heavier[0] - lighter[0])


def _pareto_front(items: Sequence[Item]) -> list[int]:
    """The items that no other beats in both weight and value, the lightest first."""
    front: list[int] = []
    for index in sorted(range(len(items)), key=items.__getitem__):
        if not front or items[index][1] < items[front[-1]][1]:
            front.append(index)
    return front


def _convex_hull(items: Sequence[Item], front: Sequence[int]) -> list[int]:
    hull: list[int] = []
    for index in front:
        while len(hull) > 1:
            before, last = items[hull[-2]], items[hull[-1]]
            if _saving(before, last) > _saving(last, items[index]):
                break
            hull.pop()
        hull.append(index)
    return hull


def _search(groups: Sequence[Sequence[tuple[float, float, int]]], capacity: float) -> tuple[float, list[int]]:
    """Dynamic programming over the Pareto front of the groups so far."""
    states: list[tuple[float, float, tuple[int, ...]]] = [(0.0, 0.0, ())]
    room = capacity - sum(items[0][0] for items in groups)
    for items in groups:
        room += items[0][0]
        grown = [
            (weight + added, value + cost, (*path, index))
            for weight, value, path in states
            for added, cost, index in items
            if weight + added <= room
        ]
        states = [grown[index] for index in _pareto_front([state[:2] for state in grown])]
        if len(states) > _MOST_STATES:
            states = [*states[: -1 : len(states) // _MOST_STATES + 1], states[-1]]
    return (states[-1][1], list(states[-1][2])) if states else (math.inf, [])
