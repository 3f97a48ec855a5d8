import itertools
import random

import pytest

from qdqlint.planner.knapsack import solve


def totals(groups, chosen):
    return [sum(items[index][side] for items, index in zip(groups, chosen, strict=True)) for side in (0, 1)]


@pytest.mark.parametrize("seed", range(40))
def test_a_small_problem_gets_its_optimum(seed):
    draw = random.Random(seed)
    groups = [[(draw.randint(0, 40), draw.random()) for _ in range(draw.randint(1, 4))] for _ in range(6)]
    capacity = draw.randint(40, 160)
    everything = (totals(groups, each) for each in itertools.product(*(range(len(x)) for x in groups)))
    best = min((value for weight, value in everything if weight <= capacity), default=None)

    solution = solve(groups, capacity)

    if best is None:
        assert solution is None
    else:
        weight, value = totals(groups, solution.chosen)
        assert weight <= capacity
        assert value == pytest.approx(best)


def test_a_large_problem_comes_within_a_thousandth_of_its_optimum():
    draw = random.Random(0)
    sizes = [(draw.randint(1, 6), draw.lognormvariate(0, 1.5)) for _ in range(120)]
    groups = [[(size * bits, loss * 4.0**-bits) for bits in (4, 5, 6, 8)] for size, loss in sizes]
    capacity = sum(size for size, _ in sizes) * 11 // 2
    least = {0: 0.0}
    for items in groups:
        grown = sorted(
            ((w + added, v + cost) for w, v in least.items() for added, cost in items), reverse=True
        )
        least = {weight: value for weight, value in grown if weight <= capacity}

    weight, value = totals(groups, solve(groups, capacity).chosen)

    assert weight <= capacity
    assert value <= min(least.values()) * 1.001
