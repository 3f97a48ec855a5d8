"""Looks for the cheapest set of swaps that reaches a target. Every step that it takes is a real run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from qdqlint.fixes.effects import unmet_promise
from qdqlint.fixes.estimates import HELPS_DB, EstimatedEffect, Estimator, float_part
from qdqlint.fixes.titles import config_title
from qdqlint.report import Conversion
from qdqlint.report.figures import noise_ratio
from qdqlint.report.messages import Depth
from qdqlint.report.output import Loss
from qdqlint.rules.fix_types import SetConfig

_ROUNDS = 14
_TAKE_BACKS = 10
_STEP = 0.75
"""The part of the error to remove in one round, where the distance to the target is not known in dB."""
_LONGEST_STEP = 0.9
"""Estimates say little about what is left once most of the error is gone."""
_COST_OF_AN_OVERRIDE = 0.002
"""In whole models: of two equally cheap edits, the shorter one wins."""
_OVERRIDES_IN_A_GLOBAL_EDIT = 3


@dataclass(frozen=True)
class Goal:
    """The figure that a search must reach: an SQNR of the output, or a value of a metric."""

    target: float
    measure: Callable[[Conversion], float | None]
    is_sqnr: bool = False
    maximize: bool = True

    def score(self, conversion: Conversion) -> float:
        value = self.measure(conversion)
        return float("-inf") if value is None else value if self.maximize else -value

    def loss(self, conversion: Conversion) -> Loss:
        """What the search steers by."""
        return "squared-error" if self.is_sqnr else conversion.output.loss

    def quality_db(self, conversion: Conversion) -> float:
        return (conversion.output.sqnr_db if self.is_sqnr else conversion.output.quality_db) or 0.0

    def is_met(self, conversion: Conversion) -> bool:
        return self.score(conversion) >= (self.target if self.maximize else -self.target)

    def needed_gain(self, conversion: Conversion) -> float:
        if not self.is_sqnr or conversion.output.sqnr_db is None:
            return _STEP
        return min(_LONGEST_STEP, 1 - noise_ratio(self.target + HELPS_DB - conversion.output.sqnr_db))


@dataclass(frozen=True, slots=True)
class SearchStep:
    """One config that a search tried, and what it gave."""

    change: str
    """The fix's title. Empty for the config that the search started from."""
    weight_bytes: int
    sqnr_db: float | None
    meets_goal: bool = False
    chosen: bool = False


@dataclass(frozen=True, slots=True)
class SearchRecord:
    """The steps of a search, stored for the page's plot of size against SQNR."""

    run: int
    """The index of the conversion."""
    model: str
    points: tuple[SearchStep, ...]
    target_sqnr_db: float | None = None
    """None where the goal was a metric."""
    results_at: float = 0.0
    """The `created_at` of the results that it started from."""


class Search:
    """Adds swaps to one conversion's config until the goal is met, then takes back the needless ones.

    `attempt` runs a trial of a fix, and gives None if the edited script fails.
    """

    def __init__(
        self,
        index: int,
        start: Conversion,
        goal: Goal,
        attempt: Callable[[SetConfig, Depth], Conversion | None],
        can_edit: Callable[[SetConfig], bool],
    ) -> None:
        self.start = start
        self._no_fix = SetConfig(index)
        self._goal = goal
        self._attempt = attempt
        self._can_edit = can_edit
        self._tried = [(self._no_fix, start)]
        self._bytes, self._macs = max(start.weight_bytes, 1), max(sum(each.macs for each in start.layers), 1)

    def run(self) -> None:
        fix, now = self._tried[0]
        taken: list[EstimatedEffect] = []
        refuted: list[SetConfig] = []
        most = len(now.layers)
        for _ in range(_ROUNDS):
            if self._goal.is_met(now) or not (swaps := self._choose(fix, now, refuted)[:most]):
                break
            larger = fix.then(self._combined(swaps))
            # Shadows are the slow part of a run, and the last step needs none.
            may_arrive = self._goal.needed_gain(now) < _LONGEST_STEP
            reached = self._try(larger, "output" if may_arrive else "candidates")
            broken = [swap for swap in swaps if reached and unmet_promise(swap.fix, now, reached)]
            if reached and not broken and self._is_progress(now, reached):
                if may_arrive and not self._goal.is_met(reached):
                    reached = self._try(larger, "candidates") or reached
                fix, now, most = larger, reached, len(now.layers)
                taken += swaps
            elif broken or len(swaps) == 1:
                refuted += [swap.fix for swap in broken or swaps]
            else:
                most = len(swaps) // 2
        if self._goal.is_met(now):
            self._take_back(taken)

    def best(self) -> tuple[SetConfig, Conversion]:
        """The cheapest fix so far that meets the goal, or else the one that came nearest."""
        if met := [each for each in self._tried if self._goal.is_met(each[1])]:
            return min(met, key=lambda each: self._measured_cost(*each))
        return max(self._tried, key=lambda each: self._goal.score(each[1]))

    def record(self, results_at: float) -> SearchRecord:
        goal, best, steps = self._goal, self.best(), []
        for tried in self._tried:
            fix, result = tried
            figures = result.weight_bytes, result.output.sqnr_db, goal.is_met(result)
            steps.append(SearchStep(config_title(fix, self.start), *figures, chosen=tried is best))
        index, target = self._no_fix.conversion_index, goal.target if goal.is_sqnr else None
        return SearchRecord(index, self.start.model, tuple(dict.fromkeys(steps)), target, results_at)

    def _try(self, fix: SetConfig, depth: Depth) -> Conversion | None:
        if result := self._attempt(fix, depth):
            self._tried.append((fix, result))
        return result

    def _is_progress(self, before: Conversion, after: Conversion) -> bool:
        gains = self._goal.quality_db(after) > self._goal.quality_db(before) + 0.05
        return gains or self._goal.is_met(after)

    def _choose(self, fix: SetConfig, now: Conversion, refuted: list[SetConfig]) -> list[EstimatedEffect]:
        """Greedy by gain for cost, where gain beyond the need counts for nothing."""
        estimator = Estimator(now, fix.conversion_index, self._goal.loss(now))
        swaps = [swap for swap in estimator.all_swaps() if swap.fix not in refuted]
        need = self._goal.needed_gain(now)
        # A swap that hardly helps is not worth a line of config, even when it is free.
        least = min(need, max((swap.gain for swap in swaps), default=0.0)) / 10
        swaps = [swap for swap in swaps if swap.gain >= least > 0 and fix.then(swap.fix) != fix]
        chosen: list[EstimatedEffect] = []
        while need > 0 and swaps:
            swap = max(swaps, key=lambda each: min(each.gain, need) / self._estimated_cost(each))
            swaps.remove(swap)
            if not self._can_edit(swap.fix):
                continue
            if swap.fix.everywhere:  # It changes what every other swap is worth.
                return chosen or [swap]
            chosen.append(swap)
            need -= swap.gain
            swaps = [each for each in swaps if each.fix.layers.keys().isdisjoint(swap.fix.layers)]
        return chosen

    def _take_back(self, taken: list[EstimatedEffect]) -> None:
        """Later swaps can make earlier ones needless."""
        for swap in sorted(taken, key=lambda each: each.gain / self._estimated_cost(each))[:_TAKE_BACKS]:
            rest = [each for each in taken if each is not swap]
            if rest and (result := self._try(self._combined(rest), "output")) and self._goal.is_met(result):
                taken = rest

    def _combined(self, swaps: list[EstimatedEffect]) -> SetConfig:
        return reduce(SetConfig.then, (swap.fix for swap in swaps), self._no_fix)

    def _estimated_cost(self, swap: EstimatedEffect) -> float:
        return self._cost(swap.fix, swap.added_bytes, swap.float_macs)

    def _measured_cost(self, fix: SetConfig, result: Conversion) -> float:
        after = result.layers_by_name()
        pairs = ((layer, after.get(layer.fqn, layer)) for layer in self.start.layers)
        float_macs = sum(
            old.macs * (float_part(new.input_qparams) - float_part(old.input_qparams)) for old, new in pairs
        )
        return self._cost(fix, result.weight_bytes - self.start.weight_bytes, float_macs)

    def _cost(self, fix: SetConfig, added_bytes: int, float_macs: float) -> float:
        """Added bytes and compute left in float, each as a part of the whole model's."""
        length = (len(fix.layers) + _OVERRIDES_IN_A_GLOBAL_EDIT * len(fix.everywhere)) * _COST_OF_AN_OVERRIDE
        return max(added_bytes, 0) / self._bytes + max(float_macs, 0) / self._macs + length
