"""Checks what happens to a model from its conversion to the script's last use of it.

Rounding cannot be switched off here, and the smallest change moves some values by a whole step. So a step
counts as a change only if it takes the output further from the float model's.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from qdqlint.report import Location
from qdqlint.report.history import Change, Step
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.history import changed_layer
from qdqlint.worker.history.before_conversion import StepsBeforeConversion
from qdqlint.worker.history.comparer import OutputComparer
from qdqlint.worker.history.digests import Checksum, Member, differing
from qdqlint.worker.history.lineage import event_counts
from qdqlint.worker.history.model_record import CallStack, ModelRecord, Revision
from qdqlint.worker.history.stages import Mode, ModelStage, PairStage, VersionStage

_LIBRARY_LOSS_DB = 1.0
_OWN_LOSS_DB = 3.0
"""The script's own passes may round in another order, which moves a small output's SQNR by a dB or two."""


@dataclass(frozen=True)
class _RevisedStage:
    """The model in eval mode, after a step that made it another version."""

    revision: Revision
    stage: VersionStage
    since: CallStack = ()


class StepsAfterConversion:
    """After `check`, `steps` and `change` are those of the whole history.

    `final` is the model as the script last used it, or None where the model pair's stands for that.
    """

    def __init__(
        self, record: ModelRecord, models: ModelPair, earlier: StepsBeforeConversion, comparer: OutputComparer
    ) -> None:
        assert record.source
        self._is_in_place = record.source.is_in_place
        self._paired, self._earlier, self._comparer = PairStage(models, True), earlier, comparer
        self._revisions = record.revisions
        self._convert = len(earlier.steps) - 1
        self.steps, self.change = list(earlier.steps), earlier.change
        self.final: ModelStage | None = None
        self.has_learned = False
        """Whether the script went on to change the converted model on purpose, as by training it."""
        self.is_unrepeatable = False
        """Whether a step seemed to change the model, but by no more than it varies from call to call."""

    def check(self) -> None:
        state = self._state()
        revisions = self._until_it_learns(state)
        revised, called = (
            self._revised_stages(revisions, state),
            [each for each in revisions if each.is_called],
        )
        last = (called or revisions)[-1]
        converted, latest = revised[0].stage, revised[-1].stage
        final = self._as_used(latest, last, is_called=bool(called))
        self.steps += [_described(each) for each in revised[1:]]

        # The library's own model can only differ from the pair's where the flow has rebuilt it.
        baseline = converted if self._is_in_place or self._earlier.is_pair_in_training else self._paired
        if self._earlier.is_pair_in_training:
            self.final = final
        has_modes = bool(final.mode.modules) or final.mode.in_graphs != latest.mode.in_graphs
        if self._is_in_place and not has_modes:
            final = latest
        if not self._comparer.differ(baseline, final):
            self._measure(revised)
            return
        comparer = self._comparer
        is_unlike_pair = comparer.differ(baseline, converted) and not comparer.is_random(converted)
        if not is_unlike_pair and not self._comparer.differ(converted, final):
            self._measure(revised)
            return
        self.final = final
        # A pair may start a model that keeps state from another one, which is no fault of the conversion.
        first = baseline if is_unlike_pair and not converted.state(self._comparer.batch) else converted
        self._blame([first, *(each.stage for each in revised), final], revised, last)

    def _state(self) -> Sequence[Member]:
        """What the model changes in itself when it is called, which is no step."""
        first, last = self._revisions[0].version, self._revisions[-1].version
        if first.digest == last.digest:
            return ()
        return VersionStage(first, Mode(last.training, in_graphs=True)).state(self._comparer.batch)

    def _until_it_learns(self, state: Sequence[Member]) -> Sequence[Revision]:
        revisions = self._revisions
        later_updates = [*(each.weight_updates for each in revisions[2:]), event_counts().weight_updates]
        for index, ((old, new), weight_updates) in enumerate(
            zip(pairwise(revisions), later_updates, strict=False), 1
        ):
            members = [x for x in differing(old.version.digest, new.version.digest) if x not in state]
            is_pruned = any(name.endswith("_mask") for _, name in members)
            has_learned = bool(members) and (new.weight_updates > old.weight_updates or is_pruned)
            if new.call is None and (has_learned or _is_cast(old, new, members)):
                self.has_learned = has_learned
                return revisions[:index]
            if (
                new.may_learn
                and weight_updates > new.weight_updates
                and (members or "" in new.version.training)
            ):
                self.has_learned = bool(members) or new.version.digest != revisions[-1].version.digest
                return revisions[:index]
        return revisions

    def _revised_stages(self, revisions: Sequence[Revision], state: Sequence[Member]) -> list[_RevisedStage]:
        is_switched = any(each.call and each.call.for_training for each in revisions)
        mode, converted = self._earlier.eval_mode, revisions[0].version
        mode = dataclasses.replace(mode, in_graphs=mode.in_graphs and not is_switched)
        revised = [_RevisedStage(revisions[0], VersionStage(converted, mode))]
        for old, new in pairwise(revisions):
            if any(each not in state for each in differing(old.version.digest, new.version.digest)):
                revised.append(
                    _RevisedStage(
                        new, VersionStage(new.version.with_state(converted, state), mode), old.stack
                    )
                )
            elif new.call:
                revised.append(_RevisedStage(new, revised[-1].stage))
        return revised

    def _as_used(self, stage: VersionStage, last: Revision, is_called: bool) -> VersionStage:
        """A script that never runs its model may be leaving the switch to eval mode to whoever does."""
        if not is_called:
            return VersionStage(stage.version, Mode(stage.mode.modules, not self._earlier.is_qat))
        return VersionStage(stage.version, Mode(last.version.training, in_graphs=True))

    def _blame(self, stages: Sequence[ModelStage], revised: Sequence[_RevisedStage], last: Revision) -> None:
        """`stages` are the baseline, the `revised`, and the model in its final mode."""
        first_db, *figures = self._comparer.over_all_batches(self._earlier.reference, stages)
        calls = [*(each.revision.call for each in revised), True]
        losses_db = [_LIBRARY_LOSS_DB if each else _OWN_LOSS_DB for each in calls]
        bad = [
            first_db is not None and found is not None and found < first_db - loss_db
            for found, loss_db in zip(figures, losses_db, strict=True)
        ]
        # A later step may mend an earlier one, so the faulty one is the first of those that stay bad.
        index = len(bad)
        while index and bad[index - 1]:
            index -= 1
        if index == len(revised) and not self._comparer.differ(stages[-2], stages[-1]):
            index += 1  # The mode makes no difference, and the loss before it was too small to count.
        self._measure(revised)
        if index > len(revised):
            return
        before, after = stages[index], stages[index + 1]
        if (sqnr_db := self._comparer.sqnr_db(before, after)) is None:
            return
        if self._comparer.varies_by(before, sqnr_db):
            self.is_unrepeatable = True
            return
        if index == len(revised):
            change = Change(self._mode_step(revised, last), sqnr_db, "training-mode")
        elif missing := revised[index].revision.missing_keys:
            change = Change(self._convert + index, sqnr_db, "missing-keys", names=missing[:16])
        elif not revised[index].revision.call and self._has_moved_statistics(before, after):
            change = Change(self._convert + index, sqnr_db, "statistics")
        else:
            change = Change(self._convert + index, sqnr_db)
        self.steps[change.step] = dataclasses.replace(
            self.steps[change.step], outcome="changed", sqnr_db=sqnr_db
        )
        if not self.change or change.step <= self.change.step:
            self.change = changed_layer.explained(change, before, after, self._comparer.batch)

    def _has_moved_statistics(self, before: ModelStage, after: ModelStage) -> bool:
        """Whether a norm has counted a batch in between, which the script gave it in training mode."""
        if not (isinstance(before, VersionStage) and isinstance(after, VersionStage)):
            return False
        training = {name for each in self._revisions if each.is_called for name in each.version.training}
        members = differing(before.version.digest, after.version.digest)
        return any(key == "num_batches_tracked" and name in training for name, key in members)

    def _measure(self, revised: Sequence[_RevisedStage]) -> None:
        for index, (old, new) in enumerate(pairwise(revised), 1):
            step = self.steps[self._convert + index]
            sqnr_db = self._comparer.sqnr_db(old.stage, new.stage)
            self.steps[self._convert + index] = dataclasses.replace(step, outcome="kept", sqnr_db=sqnr_db)

    def _mode_step(self, revised: Sequence[_RevisedStage], last: Revision) -> int:
        """The index of the step that has the model run in training mode."""
        latest = revised[-1].stage
        if self._comparer.differ(latest, VersionStage(latest.version, Mode(latest.mode.modules, True))):
            switches = [
                i for i, each in enumerate(revised) if each.revision.call and each.revision.call.for_training
            ]
            if switches:
                return self._convert + switches[-1]
            traced = self._earlier.traced_in_training
            return self._convert if traced is None or self._earlier.needs_switch else traced
        if switch := last.switch:
            self.steps.append(Step(switch.kind, switch.name, switch.location))
            return len(self.steps) - 1
        return self._convert


def _is_cast(old: Revision, new: Revision, members: Sequence[Member]) -> bool:
    marks = ((old.version.digest.get(each), new.version.digest.get(each)) for each in members)
    return any(
        isinstance(was, Checksum)
        and isinstance(now, Checksum)
        and was.dtype != now.dtype
        and was.dtype.is_floating_point
        and now.dtype.is_floating_point
        for was, now in marks
    )


def _described(revised: _RevisedStage) -> Step:
    if call := revised.revision.call:
        return Step(call.kind, call.name, call.location)
    # The two uses of the model, in the innermost function that was running at both.
    parting: tuple[Location | None, Location | None] = next(
        ((old, new) for old, new in zip(revised.since, revised.revision.stack, strict=False) if old != new),
        (None, next(reversed(revised.revision.stack), None)),
    )
    return Step("script", location=parting[1], since=parting[0])
