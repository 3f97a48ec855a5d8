"""What the trials of a search have given, and which of it is best."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qdqlint.fixes.effects import restores_slices
from qdqlint.fixes.estimates import HELPS_DB, WORTH_SHOWING_DB
from qdqlint.planner.forecast import gains_on_both_halves, judged_db, may_be_chance
from qdqlint.planner.goal import Goal
from qdqlint.planner.outliers import Outliers, outliers_of
from qdqlint.planner.planner import MOST_FLOAT_SHARE, SIZE_DB, free_bytes
from qdqlint.report import Conversion, Report
from qdqlint.report.output import GOOD_TOTAL_DB
from qdqlint.rules.fix_types import SetConfig

WIPED_DB = 20.0
"""What a wiped-out output counts against a model, since its loss hardly shows it."""
_EXCEPTIONS_DB = 0.4
"""A change of the default alone is worth about 1% of the size."""


@dataclass(frozen=True)
class Outcome:
    """A fix with the results of its trial, or no fix with the user's own results."""

    fix: SetConfig
    report: Report
    penalty_db: float = 0.0
    float_share: float = 0.0
    """The part of the quantized weights that it returned to float."""

    @property
    def conversion(self) -> Conversion:
        return self.report.conversions[self.fix.conversion_index]


class Outcomes(list[Outcome]):
    """The first is the script as it is. Under a size the best has most merit, and for a target least cost."""

    def __init__(self, first: Outcome, goal: Goal) -> None:
        super().__init__([first])
        self.goal = goal
        self.start = first.conversion
        self.loss = goal.loss(self.start)
        self.most_bytes = goal.most_bytes(self.start)

    @property
    def runs(self) -> list[Conversion]:
        return [each.conversion for each in self]

    def is_real(self, float_share: float) -> bool:
        return self.goal.allows_float or float_share <= MOST_FLOAT_SHARE

    def is_met(self, outcome: Outcome) -> bool:
        return self.goal.is_met(outcome.conversion, self.runs) and self.is_real(outcome.float_share)

    def shortfall_db(self, outcome: Outcome) -> float:
        return self.goal.shortfall_db(outcome.conversion, self.runs)

    def best(self) -> Outcome:
        """The best of those that meet the goal, or else the one that came nearest."""
        met = list(filter(self.is_met, self))
        if met and self.goal.has_target:
            return min(met, key=self.cost_db)
        if met:
            return self._of_most_merit(list(filter(self._is_borne_out, met)) or met)

        def nearness(outcome: Outcome) -> tuple[float, float]:
            room = self.most_bytes - outcome.conversion.weight_bytes
            return min(0.0, room), self.quality_db(outcome) - HELPS_DB * bool(outcome.fix.repairs)

        return max((each for each in self if self.is_real(each.float_share)), key=nearness)

    def doubted(self) -> Outcome | None:
        """The one that would be best, if its gain could be told from chance."""
        met = [] if self.goal.has_target else list(filter(self.is_met, self))
        seemingly_best = self._of_most_merit(met) if met else None
        return None if seemingly_best is self.best() else seemingly_best

    def too_costly(self) -> Outcome | None:
        """Where no edit is best, the one that clearly gains, but less than its penalty."""
        if self.goal.has_target or self.best() is not self[0]:
            return None
        sound = (x for x in self if self.is_met(x) and self._is_borne_out(x) and not self.wiped_db(x))
        found = max(sound, key=self.quality_db, default=self[0])
        return found if self.quality_db(found) > self.quality_db(self[0]) + WORTH_SHOWING_DB else None

    def wanted_db(self) -> float:
        """The quality at which the targets are met, as seen from the outcome that was nearest to them."""
        pairs = [(self.shortfall_db(each), self.quality_db(each)) for each in self]
        shortfall_db, reached_db = min(pairs, key=lambda pair: abs(pair[0]))
        return max([reached_db + shortfall_db, *(reached for short, reached in pairs if short > 0)])

    def quality_db(self, outcome: Outcome) -> float:
        return judged_db(outcome.conversion, self.start, self.loss)

    def typical_db(self, outcome: Outcome) -> float:
        """The quality to expect of similar plans, in which the same inputs need not go wrong."""
        outliers = self.outliers(outcome)
        return self.quality_db(outcome) + (outliers.cost_db if outliers else 0.0)

    def outliers(self, outcome: Outcome) -> Outliers | None:
        """A target has to hold with them, so under one they count like any input."""
        return None if self.goal.has_target else outliers_of(outcome.conversion, self.start, self.loss)

    def merit_db(self, outcome: Outcome) -> float:
        """A fix has to gain a little to be worth making."""
        price_db = outcome.penalty_db + self.wiped_db(outcome)
        return self.quality_db(outcome) - price_db + HELPS_DB * (outcome is self[0])

    def wiped_db(self, outcome: Outcome) -> float:
        """A poor total hides what is wiped out. So to fall to one mends nothing, and to rise does no harm."""
        start, output = self.start.output, outcome.conversion.output
        if not output.wiped:
            return WIPED_DB * bool(start.wiped and not output.has_a_good_total)
        if start.wiped or start.has_a_good_total:
            return WIPED_DB
        return min(WIPED_DB, max(0.0, (output.sqnr_db or 0.0) - GOOD_TOTAL_DB))

    def cost_db(self, outcome: Outcome) -> float:
        return self.cost_of(outcome.conversion.weight_bytes, outcome.penalty_db, bool(outcome.fix.layers))

    def cost_of(self, size: int, penalty_db: float, has_exceptions: bool) -> float:
        """Bytes up to the free size only break ties, and a plan gets no credit for shrinking the model."""
        present = max(self.start.weight_bytes, 1)
        paid, free = max(0, size - free_bytes(self.start)) / present, abs(size - present) / present
        return SIZE_DB * paid + 0.1 * free + penalty_db + _EXCEPTIONS_DB * has_exceptions

    def _of_most_merit(self, outcomes: Sequence[Outcome]) -> Outcome:
        """If the best has something wiped out too, that does not count against the others."""
        best = max(outcomes, key=self.merit_db)
        if not best.conversion.output.wiped:
            return best
        alike = (each for each in outcomes if each.conversion.output.wiped)
        return max(alike, key=lambda each: self.merit_db(each) + self.wiped_db(each))

    def _is_borne_out(self, outcome: Outcome) -> bool:
        result = outcome.conversion
        if outcome is self[0] or restores_slices(self.start, result):
            return True
        if _only_refines_weights(outcome.fix) and gains_on_both_halves(result, self.start, self.loss):
            return True
        return not may_be_chance(result, self.start, self.loss)


def _only_refines_weights(fix: SetConfig) -> bool:
    """No channel's range is wider than its tensor's, so this rounds more finely whatever the inputs are."""
    return fix.everywhere == ("per-channel",) and not (fix.layers or fix.repairs)
