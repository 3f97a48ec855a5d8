"""Checks that a model which keeps state from call to call still does so after it has become a graph.

Every other pass starts from the same state, and so cannot see a state that has become a constant.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from typing import Any

from torch import nn

from qdqlint.report.figures import EXACT_DB
from qdqlint.report.history import Change
from qdqlint.report.module_names import joined
from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.tensors import Batch, Outputs, as_called
from qdqlint.worker.compare.tokens import Signature, Tokens
from qdqlint.worker.history.comparer import SAME_DB
from qdqlint.worker.history.digests import Member, differing, state_digest
from qdqlint.worker.history.stages import VersionStage, Visit
from qdqlint.worker.history.versions import copy_members

_FEWEST_CALLS, _MOST_CALLS = 4, 8
_MOST_MEMBERS = 16
_NEVER_MATTERS_DB = 60.0
_ABOVE_ROUNDING_DB = 3.0

NumberedStep = tuple[int, VersionStage, VersionStage]
"""A step's index in the history, and the model on both sides of it."""


@dataclass(frozen=True, eq=False)
class CarryingStage:
    """A stage that gets each batch in the state which the batches before it leave."""

    stage: VersionStage
    batches: Sequence[Batch]

    def run(self, batch: Batch, visit: Visit | None = None) -> Any:
        positions = {content_key(each): index for index, each in enumerate(self.batches)}
        fits = [x.shape for x in batch.values] == [x.shape for x in self.batches[-1].values]
        position = positions.get(content_key(batch), len(self.batches) - 1 if fits else 0)
        model = self.stage.module(visit)
        for earlier in self.batches[:position]:
            earlier.cloned().given_to(model)
        return batch.cloned().given_to(model)


@dataclass(frozen=True)
class LostState:
    """The step after which the model no longer follows its state, and the stages for the headline."""

    change: Change
    reference: CarryingStage
    final: CarryingStage


class CarriedState:
    """Runs stages over a few batches in a row, each from the `state` that the user's model `origin` has."""

    def __init__(
        self, origin: VersionStage, state: Collection[Member], batches: Sequence[Batch], signature: Signature
    ) -> None:
        self._origin, self._state, self._signature = origin, tuple(state), signature
        count = min(max(len(batches), _FEWEST_CALLS), _MOST_CALLS)
        self._batches = list(islice(cycle(batches), count))
        self._expected: list[Outputs] = []
        try:
            for outputs in self._outputs(origin.module()):
                self._expected.append(outputs)
        except (RuntimeError, IndexError, AssertionError):  # Its cache is full, or is for another shape.
            del self._batches[len(self._expected) :]
        self._effects = cache(self._measure_effects)

    def lost(self, steps: Sequence[NumberedStep], rounding_db: float | None) -> LostState | None:
        """`steps` ends with the conversion. `rounding_db` is what that leaves of a single call's output."""
        if len(self._batches) < 2:
            return None
        matters_db = min(
            (EXACT_DB if rounding_db is None else rounding_db) - _ABOVE_ROUNDING_DB, _NEVER_MATTERS_DB
        )
        converted = steps[-1][2]
        if _sqnr_db(self._expected, self._carried(converted)) >= matters_db:
            return None
        # Rounding errors add up in a healthy state too, so the output must not depend on the state at all.
        for index, before, after in steps:
            old, new = self._effects(before), self._effects(after)
            lost = [member for member, db in old.items() if db < matters_db and member not in new]
            if lost and len(new) < len(old):  # Else the step has only renamed it.
                sqnr_db = _sqnr_db(self._carried(before), self._carried(after))
                change = Change(index, sqnr_db, "state", names=tuple(joined(*each) for each in lost))
                ends = (CarryingStage(self._reset(each), self._batches) for each in (before, converted))
                return LostState(change, *ends)
        return None

    def _measure_effects(self, stage: VersionStage) -> dict[Member, float]:
        """The members that carry something to a later output, each with the SQNR left if it is held still."""
        stage = self._reset(stage)
        model = stage.module()
        initial, changed, carried = state_digest(model), set[Member](), []
        for outputs in self._outputs(model):
            carried.append(outputs)
            changed.update(differing(initial, state_digest(model)))
        effects = {
            member: _sqnr_db(carried, list(self._outputs(stage.module(), (stage, member))))
            for member in sorted(changed)[:_MOST_MEMBERS]
        }
        return {member: db for member, db in effects.items() if db < SAME_DB}

    def _reset(self, stage: VersionStage) -> VersionStage:
        """Calibration has moved the state of the later stages on."""
        return dataclasses.replace(stage, version=stage.version.with_state(self._origin.version, self._state))

    def _carried(self, stage: VersionStage) -> list[Outputs]:
        return list(self._outputs(self._reset(stage).module()))

    def _outputs(
        self, model: nn.Module, held: tuple[VersionStage, Member] | None = None
    ) -> Iterator[Outputs]:
        """Before each call, the `held` member gets back the value that it has in that stage."""
        for batch in self._batches:
            if held:
                copy_members(held[0].version.module(), model, held[1:])
            with as_called(0, batch):
                outputs = Tokens(self._signature, batch).compared(batch.cloned().given_to(model))
            yield {name: each.detach().clone() for name, each in outputs.items()}  # It may be the state.


def _sqnr_db(expected: Sequence[Outputs], found: Sequence[Outputs]) -> float:
    sums = OutputSums(detailed=False)
    for pair in zip(expected, found, strict=True):
        sums.add(*pair)
    error = sums.total.error()
    return error.sqnr_db if error else EXACT_DB
