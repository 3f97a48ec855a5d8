"""Looks for the cheapest set of swaps that reaches a target. Every step that it takes is a real run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from qdqlint.fixes.plan import Plan
from qdqlint.fixes.proposals import HELPS_DB, Proposal, Proposer, float_part
from qdqlint.fixes.verdict import unmet_promise
from qdqlint.report import Conversion
from qdqlint.report.figures import noise_ratio
from qdqlint.report.messages import Depth

_ROUNDS = 14
_TAKE_BACKS = 10
_STEP = 0.75
"""The part of the error to remove in one round, where the distance to the target is not known in dB."""
_LONGEST_STEP = 0.9
"""Estimates say little about what is left once most of the error is gone."""
_COST_OF_A_RULE = 0.002
"""In whole models: of two equally cheap edits, the shorter one wins."""
_RULES_IN_A_GLOBAL_EDIT = 3


@dataclass(frozen=True)
class Goal:
    target: float
    measure: Callable[[Conversion], float | None]
    is_sqnr: bool = False
    maximize: bool = True

    def score(self, run: Conversion) -> float:
        value = self.measure(run)
        return float("-inf") if value is None else value if self.maximize else -value

    def is_met(self, run: Conversion) -> bool:
        return self.score(run) >= (self.target if self.maximize else -self.target)

    def needed_gain(self, run: Conversion) -> float:
        if not self.is_sqnr or run.output.sqnr_db is None:
            return _STEP
        return min(_LONGEST_STEP, 1 - noise_ratio(self.target + HELPS_DB - run.output.sqnr_db))


@dataclass(frozen=True)
class Point:
    plan: Plan
    run: Conversion


@dataclass
class Search:
    """`attempt` quantizes with a plan, and gives None if the edited script does not get that far."""

    start: Point
    goal: Goal
    attempt: Callable[[Plan, Depth], Conversion | None]
    can_spell: Callable[[Plan], bool]
    tried: list[Point] = field(default_factory=list)

    def best(self) -> Point:
        point, taken = self._climb()
        if taken and self.goal.is_met(point.run):
            self._take_back(point, taken)
        return self.best_so_far()

    def best_so_far(self) -> Point:
        """The cheapest point that meets the goal, or else the one that came nearest."""
        if met := [each for each in self.tried if self.goal.is_met(each.run)]:
            return min(met, key=self._real_cost)
        return max([self.start, *self.tried], key=lambda each: self.goal.score(each.run))

    def _try(self, plan: Plan, depth: Depth) -> Point | None:
        run = self.attempt(plan, depth)
        if run is None:
            return None
        self.tried.append(Point(plan, run))
        return self.tried[-1]

    def _climb(self) -> tuple[Point, list[Proposal]]:
        point = self.start
        taken: list[Proposal] = []
        refuted: list[Plan] = []
        most = len(point.run.layers)
        for _ in range(_ROUNDS):
            if self.goal.is_met(point.run) or not (moves := self._choose(point, refuted)[:most]):
                break
            step = _combined(point.plan.run, moves)
            # Shadows are the slow part of a run, and the last step needs none.
            may_arrive = self.goal.needed_gain(point.run) < _LONGEST_STEP
            reached = self._try(point.plan.then(step), "output" if may_arrive else "candidates")
            broken = [move for move in moves if reached and unmet_promise(move.plan, point.run, reached.run)]
            if reached and not broken and self._is_progress(point.run, reached.run):
                if may_arrive and not self.goal.is_met(reached.run):
                    reached = self._try(reached.plan, "candidates") or reached
                point, most = reached, len(point.run.layers)
                taken += moves
            elif broken or len(moves) == 1:
                refuted += [move.plan for move in broken or moves]
            else:
                most = len(moves) // 2
        return point, taken

    def _is_progress(self, before: Conversion, after: Conversion) -> bool:
        return (
            self.goal.is_met(after) or (after.output.sqnr_db or 0.0) > (before.output.sqnr_db or 0.0) + 0.05
        )

    def _choose(self, point: Point, refuted: list[Plan]) -> list[Proposal]:
        """Greedy by gain for cost, where gain beyond the need counts for nothing."""
        moves = [move for move in Proposer(point.run, point.plan.run).moves() if move.plan not in refuted]
        need = self.goal.needed_gain(point.run)
        # A swap that hardly helps is a poor buy even when it is free.
        least = min(need, max((move.gain for move in moves), default=0.0)) / 10
        moves = [
            move for move in moves if move.gain >= least > 0 and point.plan.then(move.plan) != point.plan
        ]
        chosen: list[Proposal] = []
        while need > 0 and moves:
            move = max(moves, key=lambda each: min(each.gain, need) / self._cost(each))
            moves.remove(move)
            if not self.can_spell(move.plan):
                continue
            if move.plan.everywhere:  # It changes what every other move is worth.
                return chosen or [move]
            chosen.append(move)
            need -= move.gain
            moves = [each for each in moves if each.plan.layers.keys().isdisjoint(move.plan.layers)]
        return chosen

    def _cost(self, move: Proposal) -> float:
        return self._price(move.plan, move.added_bytes, move.float_macs)

    def _real_cost(self, point: Point) -> float:
        after = point.run.layers_by_name()
        pairs = ((layer, after.get(layer.fqn, layer)) for layer in self.start.run.layers)
        float_macs = sum(
            old.macs * (float_part(new.input_qparams) - float_part(old.input_qparams)) for old, new in pairs
        )
        return self._price(point.plan, point.run.weight_bytes - self.start.run.weight_bytes, float_macs)

    def _price(self, plan: Plan, added_bytes: int, float_macs: float) -> float:
        """Added bytes and compute left in float, each as a part of the whole model's."""
        rules = len(plan.layers) + _RULES_IN_A_GLOBAL_EDIT * len(plan.everywhere)
        size, macs = self._whole
        return max(added_bytes, 0) / size + max(float_macs, 0) / macs + rules * _COST_OF_A_RULE

    @cached_property
    def _whole(self) -> tuple[int, int]:
        return max(self.start.run.weight_bytes, 1), max(sum(layer.macs for layer in self.start.run.layers), 1)

    def _take_back(self, point: Point, taken: list[Proposal]) -> None:
        """Later swaps can make earlier ones needless."""
        for move in sorted(taken, key=lambda each: each.gain / self._cost(each))[:_TAKE_BACKS]:
            rest = [each for each in taken if each is not move]
            lighter = self._try(_combined(point.plan.run, rest), "output") if rest else None
            if lighter and self.goal.is_met(lighter.run):
                taken = rest


def _combined(run: int, moves: list[Proposal]) -> Plan:
    plan = Plan(run)
    for move in moves:
        plan = plan.then(move.plan)
    return plan
