"""The output's figures on some samples, each with its 95% confidence interval."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from qdqlint.report.figures import sqnr_db
from qdqlint.report.output import Loss
from qdqlint.report.sample import Sample

_Z = 1.96
_STUDENT = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78}
"""Student's t by degrees of freedom. Beyond these, `_Z + 2.7 / degrees` is within 2%."""

SamplePair = tuple[Sample, Sample]
"""The same inputs before and after an edit."""


@dataclass(frozen=True, slots=True)
class Interval:
    """A figure. One sample gives it no bounds."""

    value: float
    low: float | None = None
    high: float | None = None

    def holds(self, figure: float) -> bool:
        return self.low is None or self.high is None or self.low < figure < self.high


def sqnr_interval(samples: Sequence[Sample]) -> Interval | None:
    return _in_db(_ratio([(each.noise, each.signal) for each in samples]))


def kl_interval(samples: Sequence[Sample]) -> Interval | None:
    return _ratio([(each.divergence, each.predictions) for each in samples])


def gain_interval(pairs: Sequence[SamplePair], loss: Loss) -> Interval | None:
    """In dB. Pairing the samples takes out how the inputs differ."""
    return _in_db(_ratio([(new.loss(loss), old.loss(loss)) for old, new in pairs]))


def agreement_interval(samples: Sequence[Sample]) -> Interval | None:
    """Wilson's score interval, which holds at 100% too."""
    if not (count := sum(each.predictions for each in samples)):
        return None
    share, weight = sum(each.agreeing for each in samples) / count, _Z**2 / count
    middle = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Interval(share, max(0.0, middle - half), min(1.0, middle + half))


def _in_db(ratio: Interval | None) -> Interval | None:
    """A smaller ratio is more dB."""
    if not ratio:
        return None
    low, high = (None if bound is None else sqnr_db(1, bound) for bound in (ratio.high, ratio.low))
    return Interval(sqnr_db(1, ratio.value), low, high)


def _ratio(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """The ratio of two sums, with bounds by the delta method on its logarithm."""
    if not (whole := sum(bottom for _, bottom in pairs)):
        return None
    ratio, degrees = sum(top for top, _ in pairs) / whole, len(pairs) - 1
    if not degrees or not math.isfinite(ratio):
        return Interval(ratio)
    if not ratio:
        return Interval(0.0, 0.0, 0.0)
    residuals = sum(((top - ratio * bottom) / (ratio * whole)) ** 2 for top, bottom in pairs)
    spread = math.exp(_STUDENT.get(degrees, _Z + 2.7 / degrees) * math.sqrt(residuals * len(pairs) / degrees))
    return Interval(ratio, ratio / spread, ratio * spread)
