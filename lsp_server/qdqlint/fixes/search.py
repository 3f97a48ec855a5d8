"""Decides which plan to try next, until one meets the goal."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from qdqlint.fixes.effects import restores_slices
from qdqlint.fixes.estimates import Estimator
from qdqlint.fixes.outcomes import WIPED_DB, Outcome, Outcomes
from qdqlint.fixes.plan_trials import PlanTrials, Trials
from qdqlint.fixes.poor_figures import is_poor
from qdqlint.planner.goal import Goal
from qdqlint.planner.moves import weight_count
from qdqlint.planner.plan import PLAIN, RELUCTANT_FLOAT_DB, Plan
from qdqlint.planner.planner import free_bytes
from qdqlint.planner.repairs import REPAIR_DB, without_repairs
from qdqlint.report import Report
from qdqlint.report.layer import FLOAT, FUSE_NORM, HISTOGRAM
from qdqlint.rules.fix_types import SetConfig

_MOST_TRIALS = 6
_FURTHER_TRIALS = 3
"""For repairs, and again after the table is measured anew."""
_TRIALS_WITH_FLOAT = 2
_MARGIN_DB = 0.3
"""A plan aims this far above a target, since its estimate is not exact and other inputs differ."""
_WORTH_A_TRIAL_DB = 0.3
_SMALLER_BY_DB = 1.2
"""A plan that is known to do is given up only for one that is about 3% smaller."""
_DOUBT_DB = 1.0
_FAR_OFF_DB = 3.0
_IN_REACH_DB = 20.0
_HEALTHY_DB = 40.0
"""About what 8 bits leave of a model without a fault."""
_POOR_DB = 20.0
_GROWTHS = (1.25, 2.0)


class Search:
    """Looks for the fix of one conversion."""

    def __init__(self, report: Report, index: int, goal: Goal, trials: Trials) -> None:
        self.index = index
        self.start = report.conversions[index]
        self.goal = goal
        self.outcomes = Outcomes(Outcome(SetConfig(index), report), goal)
        self.plans = PlanTrials(self.outcomes[0], self.outcomes, trials, _MOST_TRIALS)
        self._trials = trials

    def best(self) -> Outcome:
        return self.outcomes.best()

    @property
    def has_an_edit(self) -> bool:
        return self.best() is not self.outcomes[0]

    @property
    def is_met(self) -> bool:
        return self.outcomes.is_met(self.best())

    def run(self) -> None:
        most_bytes = self.outcomes.most_bytes
        if not self.goal.has_target:
            self._restore_wiped_outputs(most_bytes)
            self._improve(most_bytes)
            if self._has_fused() and self._measure_again():
                self._improve(most_bytes)
            self._repair(most_bytes)
            self._spend_if_poor(most_bytes)
            return
        if not self.is_met:
            self._reach_target()
        if not self.is_met:
            self._come_near(most_bytes)
        if self._is_in_reach():
            self._repair(most_bytes)
        if self._is_in_reach() and (self._has_fused() or self._is_far_off()) and self._measure_again():
            self._reach_target()

    def slower_plans_reach_db(self) -> float | None:
        """A quality that the size would allow, and that the price of speed kept the best plan from."""
        plans, reached_db = self.plans, self.outcomes.quality_db(self.best())
        if self.goal.has_target or not self.goal.asks_to_spend(self.start) or reached_db >= _HEALTHY_DB:
            return None
        if self.start.noise_that_bounds(self.best().conversion.output):
            return None
        estimates_db = map(plans.forecast.quality_db, plans.planner.at_any_speed(self.outcomes.most_bytes))
        # Such plans remove most of the loss, so only half of their estimated lead is counted on.
        is_far_ahead = max(estimates_db, default=reached_db) > reached_db + 2 * _FAR_OFF_DB
        return reached_db + _FAR_OFF_DB if is_far_ahead else None

    def _is_in_reach(self) -> bool:
        """Whether a missed target is worth the slow steps. A repair can mend a broken model altogether."""
        is_near = self.outcomes.shortfall_db(self.best()) < _IN_REACH_DB
        return not self.is_met and (is_near or self.outcomes.wanted_db() < _HEALTHY_DB)

    def _come_near(self, most_bytes: float) -> None:
        """Looks for the best model that leaves most weights quantized. It grows more only if it has to."""
        at_eight_bits = sum(max(layer.weight_bytes, weight_count(layer)) for layer in self.start.layers)
        sizes = (max(growth * at_eight_bits, free_bytes(self.start)) for growth in _GROWTHS)
        for limit in sorted({min(most_bytes, each) for each in sizes}):
            self._improve(limit)
            if self.has_an_edit and not is_poor(self.best().conversion, _POOR_DB):
                return

    def _improve(self, most_bytes: float, least_gain_db: float = 0.0) -> None:
        """Tries the plans of that size, the most promising first, while one may beat the best so far."""
        plans = self.plans
        found = plans.within_size(most_bytes)
        while plans.left and (untried := plans.untried(found)):
            plan = max(untried, key=self._estimated_merit_db)
            lead_db = max(least_gain_db, _WORTH_A_TRIAL_DB * (len(self.outcomes) > 1))
            bar_db = self._best_db(self.outcomes.merit_db, most_bytes) + lead_db
            if self._estimated_merit_db(plan) < bar_db:
                return
            if not (outcome := plans.run(plan)):
                found = plans.within_size(most_bytes)
            elif (excess := outcome.conversion.weight_bytes - most_bytes) > 0:
                found = plans.within_size(min(most_bytes, plan.bytes) - excess)
            elif self.goal.has_target and self.is_met:
                self._reach_target()
                return

    def _spend_if_poor(self, most_bytes: float) -> None:
        """Speed is worth little in a model that stays poor, so float gets a turn where it gains much."""
        is_settled = self.goal.keeps_speed or self.goal.asks_to_spend(self.start)
        if is_settled or not is_poor(self.best().conversion, _POOR_DB):
            return
        self.plans.start_spending()
        self.plans.left = _TRIALS_WITH_FLOAT
        # The free 64 KB could hold most of a small model in float.
        self._improve(min(most_bytes, 1.01 * self.start.weight_bytes), _FAR_OFF_DB)

    def _repair(self, most_bytes: float) -> None:
        """Tries repairs on the best formats. Fewer of them are tried only where all together disappoint."""
        plans, outcomes = self.plans, self.outcomes
        merit_db = outcomes.quality_db if self.goal.has_target else outcomes.merit_db
        merits_db = {
            plan: merit_db(outcome)
            for plan, outcome in plans.tried.items()
            if outcome and not plan.repairs and outcome.conversion.weight_bytes <= most_bytes
        }
        if not merits_db:
            return
        plain, plans.left = max(merits_db, key=merits_db.__getitem__), _FURTHER_TRIALS
        for variant in plans.untried(plans.repaired([plain])):
            promised_db = plans.forecast.repair_gain_db(variant) - REPAIR_DB
            bar_db = self._best_db(merit_db, most_bytes) + _WORTH_A_TRIAL_DB
            outcome = plans.run(variant) if plans.left and merits_db[plain] + promised_db > bar_db else None
            if outcome and merit_db(outcome) > merits_db[plain] + promised_db / 2:
                return

    def _reach_target(self) -> None:
        """Tries the cheapest plan that should do, until one does and no much cheaper one is left."""
        plans, outcomes, misses = self.plans, self.outcomes, 0
        while plans.left and (enough := self._promising(_MARGIN_DB * (1 + misses))):
            plan = min(enough, key=self._estimated_cost_db)
            if plan.exceptions:
                plan = self._much_cheaper_default(plan) or plan
            if self.is_met and self._estimated_cost_db(plan) > outcomes.cost_db(self.best()) - _SMALLER_BY_DB:
                return
            if self._try_without_repairs(plan) and (outcome := plans.run(plan)):
                misses += not outcomes.is_met(outcome)

    def _much_cheaper_default(self, plan: Plan) -> Plan | None:
        """One that falls just short by an estimate which no trial has corrected yet."""
        plans, forecast = self.plans, self.plans.forecast
        least_db = self.outcomes.wanted_db() - _DOUBT_DB
        most_db = self._estimated_cost_db(plan) - _SMALLER_BY_DB
        unsure = (x for x in plans.untried(plans.planner.global_plans) if not forecast.knows_family(x))
        fitting = (x for x in unsure if x.bytes <= self.outcomes.most_bytes)
        cheaper = (x for x in fitting if self._estimated_cost_db(x) < most_db)
        best = max(cheaper, key=forecast.quality_db, default=None)
        return best if best and forecast.quality_db(best) >= least_db else None

    def _try_without_repairs(self, plan: Plan) -> bool:
        """Only beside that trial does theirs show what repairs gain. Returns whether theirs is still due."""
        plans, plain = self.plans, without_repairs(plan)
        if not plan.repairs or plans.forecast.knows_repairs(plan) or plain in plans.tried:
            return True
        if not (outcome := plans.run(plain)) or self.outcomes.is_met(outcome):
            return False
        # Every result moves the next plan a little, which would then need such a trial again.
        is_near = plans.forecast.quality_db(plan) > self.outcomes.wanted_db() - _FAR_OFF_DB
        return is_near and bool(plans.left)

    def _promising(self, margin_db: float) -> list[Plan]:
        """Before the target is given up, plans that may just reach it get a trial too."""
        wanted_db = self.outcomes.wanted_db()
        margins_db = (margin_db,) if self.is_met else (margin_db, 0.0, -_DOUBT_DB)
        return next(filter(None, (self._reaching(wanted_db + each) for each in margins_db)), [])

    def _reaching(self, wanted_db: float) -> list[Plan]:
        """The untried plans that should reach this quality. Repairs let smaller formats do."""
        plans, forecast, most_bytes = self.plans, self.plans.forecast, self.outcomes.most_bytes

        def within(least_db: float) -> list[Plan]:
            return plans.planner.within_loss(lambda family: forecast.loss_for(least_db, family))

        free = [plans.no_plan, *plans.planner.within_size(min(most_bytes, free_bytes(self.start)))]
        plain = within(wanted_db)
        found = [*plain, *free, *plans.repaired(free)]
        # What repairs gain depends on the plan, and the plan on what they gain. Two rounds settle that.
        for _ in range(2):
            cheapest = sorted(plain, key=self._estimated_cost_db)[:1] or free[:1]
            if gain_db := max(map(forecast.repair_gain_db, plans.repaired(cheapest)), default=0.0):
                plain = within(wanted_db - gain_db)
                found += plans.repaired(plain)
        fitting = (plan for plan in plans.untried(found) if plan.bytes <= most_bytes)
        return [plan for plan in fitting if forecast.quality_db(plan) >= wanted_db - 0.01]

    def _has_fused(self) -> bool:
        """The table is then that of layers which no longer exist."""
        fix = self.best().fix
        return any(FUSE_NORM in keys for keys in (fix.everywhere, *fix.layers.values()))

    def _is_far_off(self) -> bool:
        """Estimates say little about what is left once a plan has removed most of the loss."""
        gain_db = self.outcomes.quality_db(self.best()) - self.outcomes.quality_db(self.outcomes[0])
        return gain_db > _FAR_OFF_DB and self.plans.largest_miss_db > _FAR_OFF_DB / 2

    def _measure_again(self) -> bool:
        """Later plans start from the best result. False if its trial fails."""
        best = self.best()
        if report := self._trials.run(best.fix, "candidates"):
            self.plans = PlanTrials(
                replace(best, report=report), self.outcomes, self._trials, _FURTHER_TRIALS
            )
        return report is not None

    def _restore_wiped_outputs(self, most_bytes: float) -> None:
        """The loss hardly shows a wiped-out output, so the planner would pass it by."""
        plans, first = self.plans, self.outcomes[0]
        estimator = Estimator(self.start, first.fix.conversion_index, self.outcomes.loss)
        found = (each for layer in self.start.layers if layer.wipes for each in estimator.for_layer(layer))
        room = max(0.0, most_bytes - self.start.weight_bytes)
        for fix in (each.fix for each in found if each.added_bytes <= room):
            # One that restores nothing must not win by what float gains elsewhere.
            floats = sum(FLOAT in keys for keys in fix.layers.values())
            plan = Plan(fix.everywhere, fix.layers, penalty_db=min(WIPED_DB / 2, RELUCTANT_FLOAT_DB * floats))
            outcome = plans.run(plan, is_estimated=False) if plans.left else None
            if outcome and restores_slices(self.start, outcome.conversion):
                self.plans = PlanTrials(
                    replace(outcome, report=first.report), self.outcomes, self._trials, plans.left
                )
                return

    def _best_db(self, merit_db: Callable[[Outcome], float], most_bytes: float) -> float:
        fitting = (each for each in self.outcomes if each.conversion.weight_bytes <= most_bytes)
        return max(map(merit_db, fitting), default=-math.inf)

    def _estimated_merit_db(self, plan: Plan) -> float:
        wiped_db = min(map(self.outcomes.wiped_db, self.outcomes))
        quality_db = self.plans.forecast.quality_db(plan) + _DOUBT_DB * self._is_owed_a_trial(plan)
        return quality_db - self.plans.base.penalty_db - plan.penalty_db - wiped_db

    def _is_owed_a_trial(self, plan: Plan) -> bool:
        """What an expert tries first gets the benefit of the doubt, once a trial has set the bar."""
        alike = (each for each in self.plans.tried if each.family == plan.family)
        return len(self.outcomes) > 1 and _is_usual(plan) and not any(map(_is_usual, alike))

    def _estimated_cost_db(self, plan: Plan) -> float:
        base = self.plans.base
        has_exceptions = bool(plan.exceptions or base.fix.layers)
        return self.outcomes.cost_of(plan.bytes, base.penalty_db + plan.penalty_db, has_exceptions)


def _is_usual(plan: Plan) -> bool:
    """A new format for all weights, or torch's default observer."""
    return plan.family in (PLAIN, (HISTOGRAM, False)) and plan.loss < 1 and not plan.exceptions
