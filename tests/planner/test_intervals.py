import random

import pytest

from qdqlint.planner.intervals import agreement_interval, kl_interval, sqnr_interval
from qdqlint.report.sample import Sample


@pytest.mark.parametrize("count", [4, 32])
def test_about_95_of_100_intervals_hold_the_true_figure(count):
    draw = random.Random(count)

    def sample():
        signal = draw.uniform(0.5, 1.5)
        return Sample(
            1, signal, signal * 0.01 * draw.gammavariate(6, 1 / 6), 10, 0, draw.gammavariate(4, 0.5)
        )

    runs = [[sample() for _ in range(count)] for _ in range(400)]

    assert 0.9 < sum(sqnr_interval(each).holds(20) for each in runs) / len(runs) < 0.99
    assert 0.9 < sum(kl_interval(each).holds(0.2) for each in runs) / len(runs) < 0.99


def test_agreement_has_the_bounds_of_wilsons_tables():
    interval = agreement_interval([Sample(predictions=100, agreeing=90)])
    assert (interval.low, interval.high) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    assert agreement_interval([Sample(predictions=32, agreeing=32)]).low == pytest.approx(0.8928, abs=1e-4)


def test_one_sample_has_no_bounds():
    interval = sqnr_interval([Sample(1, 100.0, 1.0)])
    assert (interval.value, interval.low, interval.high) == (20, None, None)
