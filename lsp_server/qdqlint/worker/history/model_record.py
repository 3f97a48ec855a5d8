"""One model from its first step to the script's last use of it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from qdqlint.report import Location
from qdqlint.report.module_names import is_inside, joined
from qdqlint.worker import capture
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import is_user_file, location_of, stack
from qdqlint.worker.flows.in_place.snapshots import float_and_quantized
from qdqlint.worker.flows.in_place.spill import NoRoomError
from qdqlint.worker.history.lineage import Lineage, StepCall, event_counts, lineage_of
from qdqlint.worker.history.other_instances import OtherInstance, other_instance
from qdqlint.worker.history.versions import Version

_MOST_REVISIONS = 32
_CANNOT_COPY = (NoRoomError, RuntimeError, TypeError, ValueError, AttributeError, LookupError, AssertionError)

CallStack = tuple[Location, ...]
"""The user's frames, outermost first."""


def current_stack() -> CallStack:
    frames = (frame for frame in stack(sys._getframe()) if is_user_file(frame.f_code.co_filename))
    return tuple(map(location_of, frames))[::-1]


@contextlib.contextmanager
def keeping_versions(give_up: Callable[[str], None]) -> Iterator[None]:
    """A model that cannot be copied is still analyzed. Only its history is lost, and a note says why."""
    try:
        yield
    except _CANNOT_COPY as error:
        give_up(summary_of(error))


def summary_of(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    if isinstance(error, NoRoomError):
        return f"no temporary folder takes the weights ({text})"
    return f"{type(error).__name__}: {text}"


@dataclass(frozen=True)
class Revision:
    """The converted model as we found it when the script used it, or right after a library's step."""

    version: Version
    call: StepCall | None = None
    """The step that made it. None for what the script may have done by its own statements."""
    stack: CallStack = field(default_factory=current_stack)
    weight_updates: int = field(default_factory=lambda: event_counts().weight_updates)
    is_called: bool = False
    may_learn: bool = False
    """Whether the call can be followed by a backward pass."""
    switch: StepCall | None = None
    """The call of `train()` whose mode the model is in."""
    missing_keys: tuple[str, ...] = ()


class ModelRecord:
    """The run's fact about a converted model. Its copies share it, and the last one that is used counts."""

    def __init__(self, lineage: Lineage, convert: StepCall, before: Version, converted: Revision) -> None:
        self.lineage, self.convert = lineage, convert
        self.before = before
        """What the conversion was given, with rounding off."""
        self.revisions = [converted]
        self.source: ModelRecord | None = self
        """The record that made the model's weights. None after a load of weights from elsewhere."""
        self.load: StepCall | None = None
        """The call that put another model's weights into this one."""
        self.is_in_place = False
        """Whether `before` is what the flow compares with, since the library only swapped weights."""
        self.continues: Continuation | None = None
        """The conversions that the model had been through before this one."""
        self.obstacle = lineage.obstacle
        self.captured: CapturedConversion | None = None
        self.watch: Callable[[nn.Module], None] | None = None
        """Has the run take the calls of another model for calls of this one."""
        self.other_instance: OtherInstance | None = None
        """What the script has to compare the model with at its first call, if that has other weights."""
        self._seen: set[Hashable] = set()

    @property
    def origin(self) -> Version:
        """The user's float model."""
        return self.lineage.steps[0].before if self.lineage.steps else self.before

    def before_call(self, model: nn.Module) -> None:
        """Looks at the model once for each place that calls it, so that a long loop pays nothing."""
        if (key := (id(model), current_stack())) not in self._seen:
            self._seen.add(key)
            self.examine(model, is_called=True)

    def examine(
        self,
        model: nn.Module,
        call: StepCall | None = None,
        is_called: bool = False,
        missing_keys: tuple[str, ...] = (),
    ) -> None:
        if not (run := capture.listener()):
            return
        last, changes_results = self.revisions[-1], call is not None
        may_learn = is_called and torch.is_grad_enabled() and any(x.requires_grad for x in model.parameters())
        with run.recording(), keeping_versions(self._give_up):
            version = Version.of(model, rounds=True, like=last.version)
            is_first_call = is_called and not any(x.is_called for x in self.revisions)
            changes_results |= version is not last.version or is_first_call
            if is_first_call and not event_counts().backward_passes:  # It may be a teacher, or an average.
                self.other_instance = other_instance(self.origin)
            switch = _latest_switch(model, after=self.convert.time)
            self.revisions.append(
                Revision(
                    version,
                    call,
                    is_called=is_called,
                    may_learn=may_learn,
                    switch=switch,
                    missing_keys=missing_keys,
                )
            )
            if len(self.revisions) > _MOST_REVISIONS:
                del self.revisions[_MOST_REVISIONS // 2]
            if call:
                self._seen.clear()
        run.used(changes_results)

    def _give_up(self, reason: str) -> None:
        self.obstacle = reason


@dataclass(frozen=True)
class Continuation:
    """The conversions that a model, or its parts, had been through when the script gave it to another step.

    It is the run's fact about what that step returns, until that is converted.
    """

    before: Version
    """The float model from before them all."""
    converted: Version
    """What they made of it."""
    records: tuple[tuple[str, ModelRecord], ...]
    """Each with the name of its module, which is empty for the whole model."""

    @staticmethod
    def of(records: Mapping[str, ModelRecord], now: Callable[[], Version]) -> Continuation | None:
        """`records` are by module, the outermost first."""
        if not records:
            return None
        before = converted = records[""].before if "" in records else now()
        found = list(records.items())
        for name, record in records.items():
            if not any(outer != name and is_inside(name, outer) for outer in records):
                before = before.with_part(name, (record.continues or record).before)
                converted = converted.with_part(name, record.revisions[0].version)
            found += [(joined(name, x), y) for x, y in record.continues.records] if record.continues else []
        return Continuation(before, converted, tuple(dict.fromkeys(found)))


def _latest_switch(model: nn.Module, after: int) -> StepCall | None:
    calls = (capture.state().fact(each, StepCall) for each in model.modules() if each.training)
    return max((each for each in calls if each and each.time > after), key=lambda x: x.time, default=None)


@dataclass(frozen=True)
class InPlaceCall:
    """The run's fact about a module that a library has quantized in place."""

    call: StepCall
    before: Version
    after: Revision

    @staticmethod
    def of(model: nn.Module, call: StepCall) -> InPlaceCall:
        """After the call: the flow has kept the float weights, and we need no copy of our own."""
        before = Version.of(float_and_quantized(model)[0])
        return InPlaceCall(call, before, Revision(Version.of(model, rounds=True)))


def record_of(model: nn.Module) -> ModelRecord | None:
    """Calls that quantize in place add up, so their record begins only when the model is first used."""
    state = capture.state()
    calls = {name: found for name, each in model.named_modules() if (found := state.fact(each, InPlaceCall))}
    record, last = (
        state.fact(model, ModelRecord),
        max(calls.values(), key=lambda x: x.call.time, default=None),
    )
    if last is None or (record and record.convert.time >= last.call.time):
        return record
    whole = calls.get("") or InPlaceCall.of(model, StepCall("convert", "", None, 0))
    before, after = whole.before, whole.after.version
    for name, each in sorted(calls.items(), key=lambda item: item[1].call.time):
        if each.call.time > whole.call.time:
            before, after = before.with_part(name, each.before), after.with_part(name, each.after.version)
    converted = Revision(after, stack=last.after.stack, weight_updates=last.after.weight_updates)
    # `before` has the float weights from before all calls in place, but not from before other conversions.
    records = ((name, state.fact(each, ModelRecord)) for name, each in model.named_modules())
    others = {name: each for name, each in records if each and not each.is_in_place}
    continues = record.continues if record and record.is_in_place else Continuation.of(others, lambda: before)
    record = ModelRecord(lineage_of(model, before), last.call, before, converted)
    record.is_in_place, record.continues = True, continues
    state.remember(model, record)
    return record


@dataclass(frozen=True)
class OpenConversion:
    """A call that is converting a model. Its flow reports the conversion before the call returns."""

    call: StepCall
    continues: Continuation | None
    lineage: Lineage
    before: Version | None


class OpenConversions(list[OpenConversion]):
    """The innermost is the last."""


def follow(captured: CapturedConversion) -> ModelRecord | str | None:
    """The record of a conversion, or why it has none. None for a flow whose steps we do not see."""
    model, state, obstacles = captured.quantized, capture.state(), list[str]()
    with keeping_versions(obstacles.append):
        if opened := next(reversed(state.part(OpenConversions)), None):
            state.remember(model, Lineage(covered=opened.lineage.covered))
            state.forget(model, ModelRecord)
            state.forget(model, Continuation)
            if opened.before is None:
                return opened.lineage.obstacle
            converted = Revision(Version.of(model, rounds=True))
            state.remember(model, made := ModelRecord(opened.lineage, opened.call, opened.before, converted))
            made.continues = opened.continues
        if record := record_of(model):
            record.captured = captured
        return record
    return obstacles[0]
