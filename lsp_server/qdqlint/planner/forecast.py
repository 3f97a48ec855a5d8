"""Turns a plan's estimated part of the loss into a figure, and learns from trials how far off that is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from qdqlint.planner.intervals import SamplePair, gain_interval, kl_interval, sqnr_interval
from qdqlint.planner.plan import Family, Plan
from qdqlint.planner.repairs import RepairChooser, without_repairs
from qdqlint.report import Conversion
from qdqlint.report.candidate import Keys
from qdqlint.report.figures import EXACT_DB, noise_ratio, sqnr_db
from qdqlint.report.output import Loss
from qdqlint.report.sample import Sample

_MOST_INTERPLAY_DB = 4.0
_NO_CHANGE_DB = 0.15
_SMALL_GAIN_DB = 1.0
_MODEST_GAIN_DB = 3.0
_MANY_SAMPLES = 16
"""With fewer, even a real gain of that size has an interval that holds zero."""


def quality_db(conversion: Conversion, loss: Loss) -> float:
    """The headline's loss in dB, where higher is better."""
    output = conversion.output
    if loss == "kl" and output.kl_divergence is not None:
        return sqnr_db(1, output.kl_divergence)
    return -EXACT_DB if output.sqnr_db is None else output.sqnr_db


def unfitted_pair(start: Conversion, result: Conversion) -> tuple[list[Sample], list[Sample]] | None:
    """The same held-back samples of both, where a repair was fitted to some of the result's inputs."""
    after = [each for each in result.samples if each.is_held_back]
    if not (after and result.repairs.applied):
        return None
    places = {(each.place, each.rows) for each in after}
    before = [each for each in start.samples if (each.place, each.rows) in places]
    return before if len(before) == len(after) else list(start.samples), after


def judged_db(result: Conversion, start: Conversion, loss: Loss) -> float:
    """`quality_db`, in which a repair gets no credit for the inputs that it was fitted to."""
    if pair := unfitted_pair(start, result):
        before, after = (kl_interval(each) if loss == "kl" else sqnr_interval(each) for each in pair)
        if before and after:
            gain_db = sqnr_db(before.value, after.value) if loss == "kl" else after.value - before.value
            return quality_db(start, loss) + gain_db
    return quality_db(result, loss)


def may_be_chance(result: Conversion, start: Conversion, loss: Loss) -> bool:
    """Whether the held-back inputs do not bear out a small gain, nor all inputs together a modest one."""
    held_back, others = _paired_halves(start, result)

    def is_in_doubt(pairs: Sequence[SamplePair]) -> bool:
        gain = gain_interval(pairs, loss)
        return bool(gain and (gain.value if gain.low is None else gain.low) <= 0)

    if not is_in_doubt(held_back):
        return False
    gain_db, shared = judged_db(result, start, loss) - quality_db(start, loss), held_back + others
    is_modest = gain_db < _MODEST_GAIN_DB and len(shared) >= _MANY_SAMPLES
    return gain_db < _SMALL_GAIN_DB or (is_modest and is_in_doubt(shared))


def gains_on_both_halves(result: Conversion, start: Conversion, loss: Loss) -> bool:
    """On the held-back inputs and on the others, by however little."""
    gains = (gain_interval(half, loss) for half in _paired_halves(start, result))
    return all(gain.value > 0 for gain in gains if gain)


def _paired_halves(start: Conversion, result: Conversion) -> tuple[list[SamplePair], list[SamplePair]]:
    """The samples that both held back, and the others that both have and no repair was fitted to."""
    before = {each.place: each for each in start.samples}
    held_back: list[SamplePair] = []
    others: list[SamplePair] = []
    for new in result.samples:
        if not new.is_fitted and (old := before.get(new.place)):
            (held_back if old.is_held_back and new.is_held_back else others).append((old, new))
    return held_back, others


class Forecast:
    """Large errors reinforce or hide each other, so a model's loss is not the sum of its layers' own.

    That interplay fades as a plan removes loss.
    """

    def __init__(self, conversion: Conversion, loss: Loss) -> None:
        self._present_db = quality_db(conversion, loss)
        summed = sum(layer.alone_loss(loss) or 0.0 for layer in conversion.layers)
        interplay_db = sqnr_db(1, summed) - self._present_db if summed else 0.0
        self._interplay_db = max(-_MOST_INTERPLAY_DB, min(_MOST_INTERPLAY_DB, interplay_db))
        self._errors_db: dict[Family, float] = {}
        self.repairs = RepairChooser(conversion)
        self._repair_gains_db: dict[tuple[str | None, Keys], float] = {}
        """As measured, by the default for activations and the repairs."""

    def quality_db(self, plan: Plan) -> float:
        formats_db = self._uncorrected_db(plan.loss) + self._errors_db.get(plan.family, 0.0)
        return min(EXACT_DB, formats_db + self.repair_gain_db(plan))

    def repair_gain_db(self, plan: Plan) -> float:
        if not plan.repairs:
            return 0.0
        if (measured_db := self._repair_gains_db.get((plan.family[0], plan.repairs))) is not None:
            return measured_db
        # Where all together did harm, a part of them may gain. Where they changed nothing, it will not.
        is_idle = any(
            default == plan.family[0] and set(keys) >= set(plan.repairs) and abs(gain_db) < _NO_CHANGE_DB
            for (default, keys), gain_db in self._repair_gains_db.items()
        )
        return 0.0 if is_idle else self.repairs.gain_db(plan)

    def knows_family(self, plan: Plan) -> bool:
        return plan.family in self._errors_db

    def knows_repairs(self, plan: Plan) -> bool:
        return (plan.family[0], plan.repairs) in self._repair_gains_db

    def loss_for(self, wanted_db: float, family: Family) -> float:
        """The inverse of `quality_db`, by bisection."""
        low, high = -EXACT_DB, EXACT_DB
        for _ in range(40):
            middle = (low + high) / 2
            reached_db = self._uncorrected_db(noise_ratio(middle)) + self._errors_db.get(family, 0.0)
            low, high = (low, middle) if reached_db >= wanted_db else (middle, high)
        return noise_ratio(high)

    def correct(self, plan: Plan, measured_db: float) -> float:
        """Returns by how much the trial was better than the first estimate of its formats."""
        if plan.repairs:
            formats_db = self.quality_db(without_repairs(plan))
            self._repair_gains_db[plan.family[0], plan.repairs] = measured_db - formats_db
            return 0.0
        self._errors_db[plan.family] = error_db = measured_db - self._uncorrected_db(plan.loss)
        return error_db

    def _uncorrected_db(self, loss: float) -> float:
        return self._present_db - 10 * math.log10(loss) + self._interplay_db * (1 - min(loss, 1.0))
