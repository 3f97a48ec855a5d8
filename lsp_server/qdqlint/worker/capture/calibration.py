"""The batches that a prepared model is given before it is converted."""

from __future__ import annotations

from torch import nn

from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calls import watch_calls
from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch


def record_calibration(prepared: nn.Module) -> None:
    """Keeps the inputs of its calls from now on. A copy of it starts with the batches so far."""
    state().remember(prepared, BatchStore())
    watch_calls(prepared, _add)


def calibration_of(prepared: nn.Module) -> BatchStore:
    """The batches so far. Later calls do not change them."""
    batches = state().fact(prepared, BatchStore)
    return BatchStore() if batches is None else batches.snapshot()


def _add(prepared: nn.Module, batch: Batch) -> None:
    if (batches := state().fact(prepared, BatchStore)) is not None and (run := listener()):
        with run.recording():
            batches.add(batch)
            batches.fed_at = batches.fed_at or user_location()
