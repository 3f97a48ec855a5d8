"""Checks the steps from the user's float model up to its conversion, all with rounding off."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from qdqlint.report.history import Change, Outcome, Step
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.history import changed_layer
from qdqlint.worker.history.carried_state import NumberedStep
from qdqlint.worker.history.comparer import OutputComparer
from qdqlint.worker.history.digests import differing
from qdqlint.worker.history.lineage import StepCall
from qdqlint.worker.history.model_record import ModelRecord
from qdqlint.worker.history.stages import Mode, ModelStage, PairStage, VersionStage
from qdqlint.worker.history.versions import Version

_MOST_MEASURED = 8
"""A small model with up to this many steps has each one measured, also where all of them keep it."""
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True, eq=False)
class _StepStages:
    """A step between two stages. Without a `call`, it is what the script did between two others."""

    call: StepCall | None
    before: VersionStage
    after: ModelStage
    part: str = ""


class StepsBeforeConversion:
    """After `check`, `steps` ends with the conversion, and `reference` is the float model of the headline."""

    def __init__(self, record: ModelRecord, models: ModelPair, comparer: OutputComparer) -> None:
        self._trail, self._comparer = record, comparer
        recorded = record.lineage.steps
        origin = record.origin
        self.is_qat = any(each.call.kind == "prepare" and each.call.for_training for each in recorded)
        self._training_calls = [
            each.call
            for each in recorded
            if each.call.for_training
            or (each.after.is_graph and not each.before.is_graph and "" in each.before.training)
        ]
        # What the user left in training mode inside a model in eval mode is part of its function.
        kept = frozenset() if "" in origin.training or origin.is_graph else origin.training
        self.eval_mode = Mode(kept, in_graphs=not self._training_calls)
        self._stages: dict[int, VersionStage] = {}

        given = self._stage(record.before)
        self.is_pair_in_training = not record.is_in_place and self._is_in_training(
            PairStage(models, False), given
        )
        """Whether the model pair runs its graph in training mode, and so cannot give the headline."""
        self.unrounded: ModelStage = (
            given if record.is_in_place or self.is_pair_in_training else PairStage(models, False)
        )
        step_stages = [
            _StepStages(x.call, self._stage(x.before), self._stage(x.after), x.part) for x in recorded
        ]
        step_stages.append(_StepStages(record.convert, given, self.unrounded))
        self._step_stages = step_stages[:1]
        for earlier, later in pairwise(step_stages):
            assert isinstance(earlier.after, VersionStage)
            if earlier.after != later.before:
                self._step_stages.append(_StepStages(None, earlier.after, later.before))
            self._step_stages.append(later)
        self.reference: ModelStage = step_stages[0].before
        self.steps = [_described(each) for each in self._step_stages]
        self.change: Change | None = None

    def _stage(self, version: Version) -> VersionStage:
        """Versions with one digest are one stage, which then runs only once."""
        key = hash(frozenset(version.digest.items()))
        return self._stages.setdefault(key, VersionStage(version, self.eval_mode))

    def _is_in_training(self, paired: PairStage, given: VersionStage) -> bool:
        as_traced, differ = VersionStage(given.version, Mode(given.mode.modules, True)), self._comparer.differ
        if given.mode.in_graphs or not differ(given, paired) or not differ(given, as_traced):
            return False
        return not self.needs_switch  # That flow takes its own copy out of training mode.

    @property
    def needs_switch(self) -> bool:
        """Whether the library has the script switch the converted graph to eval mode."""
        return self.is_qat and self._trail.convert.name == "convert_pt2e"

    @property
    def traced_in_training(self) -> int | None:
        """The index of the last step that put training mode into a graph."""
        indices = [index for index, each in enumerate(self._step_stages) if each.call in self._training_calls]
        return indices[-1] if indices else None

    @property
    def origin(self) -> VersionStage:
        return self._step_stages[0].before

    def library_steps(self, converted: VersionStage) -> list[NumberedStep]:
        """The last one is the conversion, which leads to `converted`."""
        *earlier, last = self._step_stages
        steps = [
            (i, x.before, x.after)
            for i, x in enumerate(earlier)
            if x.call and isinstance(x.after, VersionStage)
        ]
        return [*steps, (len(earlier), last.before, converted)]

    def check(self) -> None:
        origin = self.origin
        if self._comparer.differ(origin, self.unrounded):
            self._search()
        else:
            self.steps = [dataclasses.replace(each, outcome="kept") for each in self.steps]
        if origin.version.is_small and len(self._step_stages) <= _MOST_MEASURED:
            for index in range(len(self._step_stages)):
                self._measure(index)
        if not self._comparer.differ(self.reference, self.unrounded) or (
            not self.change and self._is_unrepeatable(self.reference)
        ):
            self.reference = self.unrounded

    def _search(self) -> None:
        own = [index for index, each in enumerate(self._step_stages) if each.call is None]
        starts, ends = [0, *(index + 1 for index in own)], [*own, len(self._step_stages)]
        for start, end, gap in zip_longest(starts, ends, own):
            changed = self._first_change(range(start, end))
            is_mended = (
                changed is not None
                and gap is not None
                and not self._comparer.is_change(
                    self._step_stages[start].before, self._step_stages[gap].after
                )
            )
            if changed is not None and not is_mended and not self.change:
                self.change = self._explained(changed)
            if gap is not None:
                self._check_own_statements(gap, is_mended)

    def _first_change(self, indices: Sequence[int]) -> int | None:
        """Among steps that follow each other directly."""
        first, last = self._step_stages[indices[0]], self._step_stages[indices[-1]]
        is_suspect = self._comparer.is_change(first.before, last.after)
        for index in indices:
            if is_suspect and self._changes(self._step_stages[index]):
                self._measure(index, "changed")
                return index
            self.steps[index] = dataclasses.replace(self.steps[index], outcome="kept")
        return None

    def _changes(self, sides: _StepStages) -> bool:
        if not self._comparer.is_change(sides.before, sides.after):
            return False
        # A model pair runs every module in eval mode, and from a state of its own.
        return not isinstance(sides.after, PairStage) or not sides.before.state(self._comparer.batch)

    def _check_own_statements(self, index: int, is_mending: bool) -> None:
        """The script means what it does between two steps, unless that is only to call the model."""
        sides, comparer = self._step_stages[index], self._comparer
        if is_mending or not comparer.differ(sides.before, sides.after):
            return self._measure(index, "kept")
        assert isinstance(sides.after, VersionStage)
        members = differing(sides.before.version.digest, sides.after.version.digest)
        prepare = self._step_stages[index - 1].call
        if (
            prepare
            and prepare.kind == "prepare"
            and not self.is_qat
            and all(x[1] in _STATISTICS for x in members)
        ):
            is_changed = comparer.is_change(sides.before, sides.after)
            self._measure(index, "changed" if is_changed else "kept")
            if is_changed and not self.change:
                blamed = index - 1 if self.traced_in_training is None else self.traced_in_training
                self.change = dataclasses.replace(self._explained(index), step=blamed, reason="statistics")
            return None
        self._measure(index, "learned")
        moved_db = self.steps[index].sqnr_db
        # A little training does not undo earlier damage, and the headline must still show that.
        if not (self.change and moved_db is not None and moved_db > self.change.sqnr_db):
            self.reference = sides.after
        return None

    def _measure(self, index: int, outcome: Outcome | None = None) -> None:
        sides, step = self._step_stages[index], self.steps[index]
        sqnr_db = self._comparer.sqnr_db(sides.before, sides.after)
        if step.outcome == "unchecked" and not self._comparer.differ(sides.before, sides.after):
            outcome = outcome or "kept"
        self.steps[index] = dataclasses.replace(step, outcome=outcome or step.outcome, sqnr_db=sqnr_db)

    def _explained(self, index: int) -> Change:
        sides, sqnr_db = self._step_stages[index], self.steps[index].sqnr_db
        assert sqnr_db is not None
        change, comparer = Change(index, sqnr_db, part=sides.part), self._comparer
        change = changed_layer.explained(
            change, sides.before, sides.after, comparer.batch, comparer.noise_db(sides.before)
        )
        if sides.call in self._training_calls and sides.before.version.is_graph is False and not self.is_qat:
            return dataclasses.replace(change, reason="training-mode")  # A branch on `self.training`.
        return change

    def _is_unrepeatable(self, stage: ModelStage) -> bool:
        """Whether it draws random numbers or keeps state, which only a model pair has alike on both sides."""
        assert isinstance(stage, VersionStage)
        return self._comparer.is_random(stage) or bool(stage.state(self._comparer.batch))


def _described(sides: _StepStages) -> Step:
    return Step(sides.call.kind, sides.call.name, sides.call.location) if sides.call else Step("script")
