"""The searches for a script, which may have several models, or quantize one in several steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from qdqlint.planner.goal import Goal
from qdqlint.planner.planner import free_bytes
from qdqlint.report import Conversion


def steps_by_model(conversions: Sequence[Conversion]) -> dict[int, list[int]]:
    """For the last conversion of each model, the indices of all that the model goes through."""
    indices = {each.name: index for index, each in enumerate(conversions)}
    steps = defaultdict(list)
    for index, each in enumerate(conversions):
        steps[indices[each.continued_in] if each.continued_in else index].append(index)
    return steps


def searches_for(
    steps: Sequence[int], conversions: Sequence[Conversion], goal: Goal
) -> Iterator[tuple[int, Goal]]:
    """The worst step gets the bytes first. Before it pays for a target, others gain what is free."""

    def own_share(index: int) -> float:
        return sum(x.impact or 0.0 for x in conversions[index].own_layers)

    worst, *others = sorted(steps, key=own_share, reverse=True)
    if goal.has_target and goal.most_bytes(conversions[worst]) >= free_bytes(conversions[worst]):
        for_free = replace(goal, sqnr_db=None, kl=None, metric=None, max_size=None)
        yield from ((index, for_free) for index in others)
    yield from ((index, goal) for index in (worst, *others))
