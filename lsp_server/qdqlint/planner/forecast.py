"""Turns a plan's estimated part of the loss into a figure, and learns from trials how far off that is."""

from __future__ import annotations

import math

from qdqlint.planner.plan import Family, Plan
from qdqlint.report import Conversion
from qdqlint.report.figures import EXACT_DB, noise_ratio, sqnr_db
from qdqlint.report.output import Loss

_MOST_INTERPLAY_DB = 4.0


def quality_db(conversion: Conversion, loss: Loss) -> float:
    """The headline's loss in dB, where higher is better."""
    output = conversion.output
    if loss == "kl" and output.kl_divergence is not None:
        return sqnr_db(1, output.kl_divergence)
    return -EXACT_DB if output.sqnr_db is None else output.sqnr_db


class Forecast:
    """Large errors reinforce or hide each other, so a model's loss is not the sum of its layers' own.

    That interplay fades as a plan removes loss.
    """

    def __init__(self, conversion: Conversion, loss: Loss) -> None:
        self._present_db = quality_db(conversion, loss)
        layers = conversion.layers
        alone = [
            x.alone_kl if loss == "kl" else x.alone_sqnr_db and noise_ratio(x.alone_sqnr_db) for x in layers
        ]
        summed = sum(filter(None, alone))
        interplay_db = sqnr_db(1, summed) - self._present_db if summed else 0.0
        self._interplay_db = max(-_MOST_INTERPLAY_DB, min(_MOST_INTERPLAY_DB, interplay_db))
        self._errors_db: dict[Family, float] = {}

    def quality_db(self, plan: Plan) -> float:
        return min(EXACT_DB, self._uncorrected_db(plan.loss) + self._errors_db.get(plan.family, 0.0))

    def loss_for(self, wanted_db: float, family: Family) -> float:
        """The inverse of `quality_db`, by bisection."""
        low, high = -EXACT_DB, EXACT_DB
        for _ in range(40):
            middle = (low + high) / 2
            reached_db = self._uncorrected_db(noise_ratio(middle)) + self._errors_db.get(family, 0.0)
            low, high = (low, middle) if reached_db >= wanted_db else (middle, high)
        return noise_ratio(high)

    def correct(self, plan: Plan, measured_db: float) -> float:
        """Returns by how much the trial was better than its first estimate."""
        self._errors_db[plan.family] = error_db = measured_db - self._uncorrected_db(plan.loss)
        return error_db

    def _uncorrected_db(self, loss: float) -> float:
        return self._present_db - 10 * math.log10(loss) + self._interplay_db * (1 - min(loss, 1.0))
