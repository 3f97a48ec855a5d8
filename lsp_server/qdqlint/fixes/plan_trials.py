"""Tries plans, and tells the planner and the forecast what each trial has shown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from qdqlint.fixes.effects import unmet_promise
from qdqlint.fixes.outcomes import Outcome, Outcomes
from qdqlint.fixes.plans import float_changes, laid_over, planner_for, weight_share
from qdqlint.planner.forecast import Forecast
from qdqlint.planner.moves import Freedom
from qdqlint.planner.plan import Plan
from qdqlint.planner.repairs import without_repairs
from qdqlint.report import Conversion, Report
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import FLOAT
from qdqlint.report.messages import Depth
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import listed

_OFF_THE_BACKEND_DB = 1.5


class Trials(Protocol):
    """Runs the script with a fix."""

    def can_write(self, fix: SetConfig) -> bool: ...

    def run(self, fix: SetConfig, depth: Depth) -> Report | None:
        """None if the edited script fails, or if the edit harms another of its models."""

    def void(self, reason: str) -> None:
        """The last trial ran, but did not do what its fix says."""


class PlanTrials:
    """The plans are made from the results of `base`, and are laid over its fix. `left` trials may follow."""

    def __init__(self, base: Outcome, outcomes: Outcomes, trials: Trials, left: int) -> None:
        goal = outcomes.goal
        self._spends = goal.asks_to_spend(outcomes.start)
        self._freedom = Freedom(
            may_shrink=outcomes.most_bytes < base.conversion.weight_bytes,
            may_slow=not goal.keeps_speed,
            may_saturate=True,
            has_bytes_to_spend=self._spends and not goal.has_target,
        )
        self.base = base
        self.left = left
        self.planner = planner_for(base.report, base.fix.conversion_index, outcomes.loss, self._freedom)
        self.forecast = Forecast(base.conversion, outcomes.loss)
        self.no_plan = Plan(bytes=base.conversion.weight_bytes)
        self.tried: dict[Plan, Outcome | None] = {self.no_plan: base}
        self.largest_miss_db = 0.0
        """Of an estimate, in either direction."""
        self._outcomes = outcomes
        self._trials = trials
        self._failed_repairs: set[Keys] = set()

    def start_spending(self) -> None:
        """From now on, float is used as freely as if the goal had asked for a larger model."""
        self._spends = True
        self.planner.allow(replace(self._freedom, has_bytes_to_spend=True))

    def within_size(self, most_bytes: float) -> list[Plan]:
        return self.planner.within_size(most_bytes, self._spends)

    def untried(self, plans: Iterable[Plan]) -> list[Plan]:
        real = (plan for plan in plans if self._outcomes.is_real(self.base.float_share + plan.float_share))
        return [plan for plan in real if plan not in self.tried and plan.repairs not in self._failed_repairs]

    def repaired(self, plans: Iterable[Plan]) -> list[Plan]:
        if not self._outcomes.goal.allows_repairs:
            return []
        return [each for plan in plans for each in self.forecast.repairs.variants(plan)]

    def run(self, plan: Plan, is_estimated: bool = True) -> Outcome | None:
        """None if the plan cannot be had, after ruling out what is to blame."""
        self.tried[plan] = None
        fix = self._fix_of(plan)
        if not self._trials.can_write(fix):
            self._rule_out_unwritable(plan)
            return None
        self.left -= 1
        if not (report := self._trials.run(fix, "output")):
            self._rule_out(self._riskiest_part(plan), default=not plan.exceptions)
            return None
        if self._is_void(plan, fix, result := report.conversions[fix.conversion_index]):
            return None
        if (needed := self._without_idle_repairs(plan, result)) != plan:
            self.left += 1
            return self.tried[needed] if needed in self.tried else self.run(needed, is_estimated)
        self.tried[plan] = outcome = self._outcome(plan, fix, report)
        self._outcomes.append(outcome)
        if is_estimated:
            error_db = self.forecast.correct(plan, self._outcomes.typical_db(outcome))
            self.largest_miss_db = max(self.largest_miss_db, abs(error_db))
        return outcome

    def _fix_of(self, plan: Plan) -> SetConfig:
        return laid_over(self.base.fix, plan, self._outcomes.start)

    def _without_idle_repairs(self, plan: Plan, result: Conversion) -> Plan:
        """One that finds nothing to do would only add its warning to every run of the script."""
        idle = set(result.repairs.idle) - set(self._outcomes.start.repairs.applied)
        needed = tuple(key for key in plan.repairs if key not in idle)
        return replace(plan, repairs=needed) if needed else without_repairs(plan)

    def _rule_out_unwritable(self, plan: Plan) -> None:
        """Writing costs no trial, so each part is tried alone."""

        def can_write(exceptions: Mapping[str, Keys]) -> bool:
            return self._trials.can_write(self._fix_of(replace(plan, exceptions=exceptions)))

        if plan.repairs or (plan.default and not can_write({})):
            self._rule_out(plan, default=True)
            return
        alone = {name: keys for name, keys in plan.exceptions.items() if not can_write({name: keys})}
        for name, keys in (alone or plan.exceptions).items():
            # Float is the plainest exception. Where it fails too, the layer cannot be named at all.
            is_nameless = name in alone and keys != (FLOAT,) and not can_write({name: (FLOAT,)})
            self.planner.ban_exception(name, None if is_nameless else keys[0])

    def _outcome(self, plan: Plan, fix: SetConfig, report: Report) -> Outcome:
        start = self._outcomes.start
        returned = float_changes(fix, start, report.conversions[fix.conversion_index]).asked
        off_the_backend = max(0, _not_delegated(report) - _not_delegated(self._outcomes[0].report))
        penalty_db = self.base.penalty_db + plan.penalty_db + _OFF_THE_BACKEND_DB * off_the_backend
        return Outcome(fix, report, penalty_db, weight_share(returned, start))

    def _is_void(self, plan: Plan, fix: SetConfig, result: Conversion) -> bool:
        start = self._outcomes.start
        changes = float_changes(fix, start, result)
        if wrong := changes.unasked or changes.quantized:
            reason = f"the edit moves {listed(wrong)} {'to' if changes.unasked else 'out of'} float unasked"
        elif broken := unmet_promise(fix, start, result):
            singles = ((name, replace(fix, layers={name: keys})) for name, keys in plan.exceptions.items())
            reason, wrong = broken, [name for name, one in singles if unmet_promise(one, start, result)]
        else:
            return False
        self._trials.void(reason)
        named = {name: plan.exceptions[name] for name in wrong if name in plan.exceptions}
        self._rule_out(replace(plan, exceptions=named or plan.exceptions), bool(plan.default and not named))
        return True

    def _riskiest_part(self, plan: Plan) -> Plan:
        """Libraries fail far more often on mixed activations than on a weight's format, or on float."""
        layers = self._outcomes.start.layers_by_name()

        def is_risky(name: str, key: str) -> bool:
            return key != FLOAT and bool((found := layers[name].candidate(key)) and found.changes_activations)

        risky = {name: keys for name, keys in plan.exceptions.items() if is_risky(name, keys[0])}
        return replace(plan, exceptions=risky or plan.exceptions)

    def _rule_out(self, plan: Plan, default: bool) -> None:
        if plan.repairs:
            self._failed_repairs.add(plan.repairs)
        elif default:
            self.planner.ban((None, key) for key in plan.default[:1])
        else:
            self.planner.ban((name, keys[0]) for name, keys in plan.exceptions.items())


def _not_delegated(report: Report) -> int:
    """The layers that some backend leaves to the portable kernels."""
    delegations = (each.delegation for each in report.lowerings if each.delegation)
    return len({op.site.layer for each in delegations for op in each.rejected})
