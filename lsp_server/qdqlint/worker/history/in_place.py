"""Keeps the model on both sides of a call that has quantized it in place."""

from __future__ import annotations

from torch import nn

from qdqlint.report import Location
from qdqlint.worker import capture
from qdqlint.worker.flows.in_place.transforms import Untransformed
from qdqlint.worker.history.lineage import Lineage, RecordedStep, StepCall, event_counts, own_lineage
from qdqlint.worker.history.model_record import InPlaceCall, ModelRecord, keeping_versions
from qdqlint.worker.history.versions import Version


def record_call(model: nn.Module, name: str, location: Location | None) -> None:
    """A transform that the library made on the way becomes a step of its own."""
    state, counts = capture.state(), event_counts()

    def give_up(reason: str) -> None:
        state.forget(model, ModelRecord)
        state.remember(model, Lineage(obstacle=reason))

    state.forget(model, InPlaceCall)
    with keeping_versions(give_up):
        earlier, time = state.fact(model, Untransformed), counts.next_time()
        call = InPlaceCall.of(model, StepCall("convert", name, location, counts.next_time()))
        state.remember(model, call)
        if earlier:
            state.forget(model, Untransformed)
            transform = StepCall("prepare", earlier.name, earlier.location, time)
            step = RecordedStep(transform, Version.of(earlier.model), call.before)
            state.remember(model, own_lineage(model).then(step))
