"""Makes a repair after `quantize_` part of the conversion. Only its first steps must keep the function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from qdqlint.worker import capture
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.in_place.snapshots import float_and_quantized
from qdqlint.worker.history.lineage import Lineage, RecordedStep, StepCall, event_counts
from qdqlint.worker.history.model_record import InPlaceCall, ModelRecord, keeping_versions, record_of
from qdqlint.worker.history.versions import Version


def repairing_in_place(run: capture.Listener, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model = next((each for each in (*args[:1], *kwargs.values()) if isinstance(each, nn.Module)), None)
    if model is None:
        return real(*args, **kwargs)
    state, begun = capture.state(), None

    def give_up(reason: str) -> None:
        state.remember(model, Lineage(obstacle=reason))

    with run.recording(), keeping_versions(give_up):
        begun = _begin(model)
    # They hold the integers that the repair is about to replace.
    state.forget(model, ModelRecord)
    for module in model.modules():
        state.forget(module, InPlaceCall)
    result = real(*args, **kwargs)
    if begun:
        lineage, convert, before = begun
        with run.recording(), keeping_versions(give_up):
            repair = StepCall("repair", "repair_quantized", user_location(), event_counts().next_time())
            after = InPlaceCall.of(model, dataclasses.replace(convert, time=event_counts().next_time()))
            state.remember(model, lineage.then(RecordedStep(repair, before, after.before)))
            state.remember(model, after)
    return result


def _begin(model: nn.Module) -> tuple[Lineage, StepCall, Version]:
    """The steps so far, the call that quantized the model, and the float model that the repair is given."""
    record, counts = record_of(model), event_counts()
    before = Version.of(float_and_quantized(model)[0], like=record.before if record else None)
    if not record:  # A part of the model that was quantized.
        return Lineage(), StepCall("convert", "quantize_", user_location(), 0), before
    lineage, has_learned = record.lineage, counts.weight_updates > record.revisions[0].weight_updates
    if before.digest != record.before.digest and not has_learned:
        statements = StepCall("script", "", user_location(), counts.next_time())
        lineage = lineage.then(RecordedStep(statements, record.before, before))
    return lineage, record.convert, before
