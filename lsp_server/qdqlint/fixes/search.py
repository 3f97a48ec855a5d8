"""Confirms plans by trials, and corrects the estimates by what those give, until one meets the goal."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from qdqlint.fixes.effects import lost_slices, unmet_promise
from qdqlint.fixes.estimates import HELPS_DB, Estimator
from qdqlint.fixes.plans import fix_of, float_changes, planner_for
from qdqlint.planner.forecast import Forecast, judged_db, may_be_chance
from qdqlint.planner.goal import Goal
from qdqlint.planner.moves import Freedom, weight_count
from qdqlint.planner.plan import PLAIN, Plan
from qdqlint.planner.planner import MOST_FLOAT_SHARE, SIZE_DB, free_bytes
from qdqlint.planner.repairs import REPAIR_DB, without_repairs
from qdqlint.report import Conversion, Report
from qdqlint.report.layer import FLOAT
from qdqlint.report.messages import Depth
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import listed

MOST_TRIALS = 6
_MOST_REPAIR_TRIALS = 3
_MARGIN_DB = 0.3
"""A plan aims this far above a target, since its estimate is not exact and other inputs differ."""
_WORTH_A_TRIAL_DB = 0.3
_SMALLER_BY_DB = 1.2
"""A plan that is known to do is given up only for one that is about 3% smaller."""
_GLOBAL_EDIT_DB = 0.4
"""A change of the default alone is worth about 1% of the size."""
_DOUBT_DB = 1.0
_FAR_OFF_DB = 3.0
_RESTORED_DB = 20.0
_OFF_THE_BACKEND_DB = 1.5


class Trials(Protocol):
    """Runs the script with a fix."""

    def can_write(self, fix: SetConfig) -> bool: ...

    def run(self, fix: SetConfig, depth: Depth) -> Report | None:
        """None if the edited script fails."""

    def void(self, reason: str) -> None:
        """The last trial ran, but did not do what its fix says."""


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


class Search:
    """Looks for the fix of one conversion. `outcomes` starts with the script as it is."""

    def __init__(self, report: Report, index: int, goal: Goal, trials: Trials) -> None:
        self.start = report.conversions[index]
        self.outcomes = [Outcome(SetConfig(index), report)]
        self.goal = goal
        self._trials = trials
        self._trials_left = MOST_TRIALS
        self._loss = goal.loss(self.start)
        self._most_bytes = goal.most_bytes(self.start)
        self._largest_miss_db = 0.0
        self._failed_repairs: set[tuple[str, ...]] = set()
        self._plan_from(self.outcomes[0])

    def _plan_from(self, base: Outcome) -> None:
        self._base = base
        freedom = Freedom(self._most_bytes < base.conversion.weight_bytes, may_slow=not self.goal.keeps_speed)
        self.planner = planner_for(base.report, base.fix.conversion_index, self._loss, freedom)
        self.forecast = Forecast(base.conversion, self._loss)
        self._no_plan = Plan(bytes=base.conversion.weight_bytes)
        self._tried = {self._no_plan}
        self._outcomes_by_plan = {self._no_plan: base}

    def run(self) -> None:
        if not self.goal.has_target:
            self._restore_wiped_outputs()
            self._improve(self._most_bytes)
        elif not self.is_met(self.outcomes[0]):
            self._reach_target()
            if not self.is_met(self.best()):
                self._improve(min(self._most_bytes, self._largest_size()))
            if not self.is_met(self.best()) and self._measure_again():
                self._reach_target()

    @property
    def runs(self) -> list[Conversion]:
        return [each.conversion for each in self.outcomes]

    def is_met(self, outcome: Outcome) -> bool:
        return self.goal.is_met(outcome.conversion, self.runs) and self._is_real(outcome.float_share)

    def best(self) -> Outcome:
        """The best of those that meet the goal, or else the one that came nearest."""
        met = [each for each in self.outcomes if self.is_met(each)]
        if met and self.goal.has_target:
            return min(met, key=self._measured_cost_db)
        if met:
            return max([each for each in met if self._is_borne_out(each)] or met, key=self._merit_db)
        real = [each for each in self.outcomes if self._is_real(each.float_share)]
        excess = [max(0.0, each.conversion.weight_bytes - self._most_bytes) for each in real]
        nearest = (each for each, over in zip(real, excess, strict=True) if over == min(excess))
        return max(nearest, key=lambda each: self._quality_db(each.conversion))

    def _is_borne_out(self, outcome: Outcome) -> bool:
        result = outcome.conversion
        restores = lost_slices(result) < lost_slices(self.start)
        return result is self.start or restores or not may_be_chance(result, self.start, self._loss)

    def _quality_db(self, result: Conversion) -> float:
        return judged_db(result, self.start, self._loss)

    def _is_real(self, float_share: float) -> bool:
        return self.goal.allows_float or float_share <= MOST_FLOAT_SHARE

    def _improve(self, most_bytes: float) -> None:
        """Tries the plans of that size, the most promising first, while one may beat the best so far."""
        plans = self.planner.within_size(most_bytes)
        while self._trials_left and (untried := self._untried(plans)):
            plan = max(untried, key=self._estimated_merit_db)
            fitting = map(self._merit_db, self._fitting(most_bytes))
            least_gain_db = _WORTH_A_TRIAL_DB * (len(self.outcomes) > 1)
            if self._estimated_merit_db(plan) < max(fitting, default=-math.inf) + least_gain_db:
                break
            if not (outcome := self._try(plan)):
                plans = self.planner.within_size(most_bytes)
            elif (excess := outcome.conversion.weight_bytes - most_bytes) > 0:
                plans = self.planner.within_size(min(most_bytes, plan.bytes) - excess)
            elif self.goal.has_target and self.is_met(outcome):
                self._reach_target()
                return
        self._repair(most_bytes)

    def _repair(self, most_bytes: float) -> None:
        """Tries repairs on the best formats. Fewer of them are tried only where all together disappoint."""
        fitting = [x for x in self._outcomes_by_plan.items() if x[1].conversion.weight_bytes <= most_bytes]
        formats = [(plan, outcome) for plan, outcome in fitting if not plan.repairs]
        if not formats or (self.goal.has_target and self.is_met(self.best())):
            return
        plan, plain = max(formats, key=lambda each: self._merit_db(each[1]))
        self._trials_left = _MOST_REPAIR_TRIALS
        for variant in self._untried(self._repaired([plan])):
            bar_db = max(self._merit_db(outcome) for outcome in self._fitting(most_bytes))
            promised_db = self.forecast.repair_gain_db(variant) - REPAIR_DB
            if self._trials_left and self._merit_db(plain) + promised_db > bar_db + _WORTH_A_TRIAL_DB:
                outcome = self._try(variant)
                if outcome and self._merit_db(outcome) > self._merit_db(plain) + promised_db / 2:
                    break

    def _fitting(self, most_bytes: float) -> list[Outcome]:
        return [each for each in self.outcomes if each.conversion.weight_bytes <= most_bytes]

    def _repaired(self, plans: Iterable[Plan]) -> list[Plan]:
        variants = (each for plan in plans for each in self.forecast.repairs.variants(plan))
        return [
            each for each in variants if each.repairs not in self._failed_repairs
        ] * self.goal.allows_repairs

    def _plans_reaching(self, wanted_db: float) -> list[Plan]:
        """Repairs let smaller formats do."""

        def within(least_db: float) -> list[Plan]:
            return self.planner.within_loss(lambda family: self.forecast.loss_for(least_db, family))

        free = [self._no_plan, *self.planner.within_size(min(self._most_bytes, free_bytes(self.start)))]
        plans = [*within(wanted_db), *free, *self._repaired(free)]
        if gain_db := max(map(self.forecast.repair_gain_db, self._repaired(plans[:1])), default=0.0):
            plans += self._repaired(within(wanted_db - gain_db))
        return [plan for plan in self._untried(plans) if self.forecast.quality_db(plan) >= wanted_db - 0.01]

    def _reach_target(self) -> None:
        """Tries the cheapest plan that should do, until one does and no much cheaper one is left."""
        misses = 0
        while self._trials_left:
            enough = self._plans_reaching(self._wanted_db() + _MARGIN_DB * (1 + misses))
            if not (fitting := [plan for plan in enough if plan.bytes <= self._most_bytes]):
                break
            plan, best = min(fitting, key=self._estimated_cost_db), self.best()
            if (
                self.is_met(best)
                and self._estimated_cost_db(plan) > self._measured_cost_db(best) - _SMALLER_BY_DB
            ):
                break
            # What repairs gain is known only beside a trial of the same formats without them.
            if (
                plan.repairs
                and not self.forecast.knows_repairs(plan)
                and without_repairs(plan) not in self._tried
            ):
                self._try(without_repairs(plan))
            elif (outcome := self._try(plan)) and not self.is_met(outcome):
                misses += 1

    def _wanted_db(self) -> float:
        """The quality at which the targets are met, as seen from the run that was nearest to them."""
        pairs = [(self.goal.shortfall_db(run, self.runs), self._quality_db(run)) for run in self.runs]
        shortfall_db, reached_db = min(pairs, key=lambda pair: abs(pair[0]))
        return max([reached_db + shortfall_db, *(reached for short, reached in pairs if short > 0)])

    def _largest_size(self) -> float:
        """With a byte for each weight and a little more, which leaves most of them quantized."""
        layers = self.start.layers
        return 1.25 * sum(max(layer.weight_bytes, weight_count(layer)) for layer in layers)

    def _measure_again(self) -> bool:
        """Estimates say little about what is left once a plan has removed most of the loss."""
        best = self.best()
        gain_db = self._quality_db(best.conversion) - self._quality_db(self.start)
        is_in_reach = self.goal.shortfall_db(best.conversion, self.runs) < _RESTORED_DB
        if not (is_in_reach and gain_db > _FAR_OFF_DB and self._largest_miss_db > _FAR_OFF_DB / 2):
            return False
        if not (report := self._trials.run(best.fix, "candidates")):
            return False
        self._plan_from(replace(best, report=report))
        self._trials_left = max(self._trials_left, MOST_TRIALS // 2)
        return True

    def _restore_wiped_outputs(self) -> None:
        """The loss hardly shows a wiped-out output, so the planner would pass it by."""
        index = self._base.fix.conversion_index
        estimator = Estimator(self.start, index, self._loss)
        for layer in (each for each in self.start.layers if each.wipes):
            for fix in (each.fix for each in estimator.for_layer(layer)):
                if not self._trials_left:
                    return
                outcome = self._try(Plan(fix.everywhere, fix.layers), corrects=False)
                if outcome and lost_slices(outcome.conversion) < lost_slices(self.start):
                    self._plan_from(Outcome(outcome.fix, self._base.report))
                    return

    def _untried(self, plans: Iterable[Plan]) -> list[Plan]:
        base_share = self._base.float_share
        return [x for x in plans if x not in self._tried and self._is_real(base_share + x.float_share)]

    def _try(self, plan: Plan, corrects: bool = True) -> Outcome | None:
        """None if the plan cannot be had, after ruling out what is to blame."""
        self._tried.add(plan)
        base, own = self._base, fix_of(plan, self._base.fix.conversion_index)
        fix = base.fix.then(own)
        if plan.repairs:
            return self._try_repairs(plan, fix)
        if not self._trials.can_write(fix):
            default_alone = base.fix.then(replace(own, layers={}))
            self._rule_out(plan, default=bool(plan.default) and not self._trials.can_write(default_alone))
            return None
        self._trials_left -= 1
        if not (report := self._trials.run(fix, "output")):
            self._rule_out(self._riskiest_part(plan), default=not plan.exceptions)
            return None
        if self._is_void(plan, fix, report.conversions[fix.conversion_index]):
            return None
        return self._keep(plan, fix, report, corrects)

    def _try_repairs(self, plan: Plan, fix: SetConfig) -> Outcome | None:
        if self._trials.can_write(fix):
            self._trials_left -= 1
            report = self._trials.run(fix, "output")
            if report and not self._is_void(plan, fix, report.conversions[fix.conversion_index]):
                return self._keep(plan, fix, report)
        self._failed_repairs.add(plan.repairs)
        return None

    def _keep(self, plan: Plan, fix: SetConfig, report: Report, corrects: bool = True) -> Outcome:
        base, result = self._base, report.conversions[fix.conversion_index]
        returned = set(float_changes(fix, self.start, result).asked)
        counts = {layer.fqn: weight_count(layer) for layer in self.start.layers}
        share = sum(counts[name] for name in returned) / max(1, sum(counts.values()))
        off_the_backend = max(0, _not_delegated(report) - _not_delegated(self.outcomes[0].report))
        penalty_db = base.penalty_db + plan.penalty_db + _OFF_THE_BACKEND_DB * off_the_backend
        self.outcomes.append(Outcome(fix, report, penalty_db, share))
        self._outcomes_by_plan[plan] = self.outcomes[-1]
        if corrects:
            error_db = self.forecast.correct(plan, self._quality_db(result))
            self._largest_miss_db = max(self._largest_miss_db, abs(error_db))
        return self.outcomes[-1]

    def _is_void(self, plan: Plan, fix: SetConfig, result: Conversion) -> bool:
        changes = float_changes(fix, self.start, result)
        if wrong := changes.unasked or changes.quantized:
            verb = "to float" if changes.unasked else "out of float"
            self._trials.void(f"the edit moves {listed(wrong)} {verb} unasked")
            named = {name: plan.exceptions[name] for name in wrong if name in plan.exceptions}
            self._rule_out(
                replace(plan, exceptions=named or plan.exceptions), bool(plan.default and not named)
            )
        elif reason := unmet_promise(fix, self.start, result):
            self._trials.void(reason)
            singles = {name: replace(fix, layers={name: keys}) for name, keys in plan.exceptions.items()}
            broken = {
                x: plan.exceptions[x] for x, one in singles.items() if unmet_promise(one, self.start, result)
            }
            self._rule_out(replace(plan, exceptions=broken), default=not broken)
        else:
            return False
        return True

    def _riskiest_part(self, plan: Plan) -> Plan:
        """Libraries fail far more often on mixed activations than on a weight's format, or on float."""
        layers = self.start.layers_by_name()

        def is_risky(name: str, key: str) -> bool:
            return key != FLOAT and bool((found := layers[name].candidate(key)) and found.changes_activations)

        risky = {name: keys for name, keys in plan.exceptions.items() if is_risky(name, keys[0])}
        return replace(plan, exceptions=risky or plan.exceptions)

    def _rule_out(self, plan: Plan, default: bool) -> None:
        if default:
            self.planner.ban((None, key) for key in plan.default[:1])
        else:
            self.planner.ban((name, keys[0]) for name, keys in plan.exceptions.items())

    def _merit_db(self, outcome: Outcome) -> float:
        """A fix has to gain a little to be worth making."""
        result, is_start = outcome.conversion, outcome is self.outcomes[0]
        wiped_db = _RESTORED_DB * bool(lost_slices(result))
        return self._quality_db(result) - outcome.penalty_db - wiped_db + HELPS_DB * is_start

    def _estimated_merit_db(self, plan: Plan) -> float:
        wiped_db = _RESTORED_DB * all(map(lost_slices, self.runs))
        # The plainest plan gets the benefit of the doubt, so that no longer edit stands in for a better one.
        is_owed_a_trial = (
            len(self.outcomes) > 1 and _is_plainest(plan) and not any(map(_is_plainest, self._tried))
        )
        quality = self.forecast.quality_db(plan) + _DOUBT_DB * is_owed_a_trial
        return quality - self._base.penalty_db - plan.penalty_db - wiped_db

    def _measured_cost_db(self, outcome: Outcome) -> float:
        return self._cost_db(outcome.conversion.weight_bytes, outcome.penalty_db, bool(outcome.fix.layers))

    def _estimated_cost_db(self, plan: Plan) -> float:
        has_exceptions = bool(plan.exceptions or self._base.fix.layers)
        return self._cost_db(plan.bytes, self._base.penalty_db + plan.penalty_db, has_exceptions)

    def _cost_db(self, size: int, penalty_db: float, has_exceptions: bool) -> float:
        """Bytes up to the free size only break ties, and a plan gets no credit for shrinking the model."""
        present = max(self.start.weight_bytes, 1)
        paid, free = max(0, size - free_bytes(self.start)) / present, abs(size - present) / present
        return SIZE_DB * paid + 0.1 * free + penalty_db + _GLOBAL_EDIT_DB * has_exceptions


def _is_plainest(plan: Plan) -> bool:
    return plan.family == PLAIN and bool(plan.default) and not plan.exceptions


def _not_delegated(report: Report) -> int:
    """The layers that some backend leaves to the portable kernels."""
    delegations = (each.delegation for each in report.lowerings if each.delegation)
    return len({op.site.layer for each in delegations for op in each.rejected})
