"""The batches that a prepared model is given before it is converted."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calls import watch_calls
from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.tensors import Batch


def record_calibration(prepared: nn.Module) -> None:
    """Keeps the inputs of its calls from now on. A copy of it starts with the batches so far."""
    state().remember(prepared, BatchStore())
    watch_calls(prepared, _add)


def calibration_of(prepared: nn.Module) -> BatchStore:
    """The batches so far. Later calls do not change them."""
    batches = state().fact(prepared, BatchStore)
    return BatchStore() if batches is None else batches.snapshot()


def calibration_without_autocast(prepared: nn.Module) -> BatchStore:
    """For torch's own quantized ops. They take only float32, though calibration and QAT may use autocast."""
    batches = calibration_of(prepared)
    batches.stored = [replace(x, batch=replace(x.batch, autocast=Autocast())) for x in batches.stored]
    return batches


def _add(prepared: nn.Module, batch: Batch) -> None:
    if (batches := state().fact(prepared, BatchStore)) is not None and (run := listener()):
        with run.recording():
            batches.add(batch)
            batches.fed_at = batches.fed_at or user_location()
