"""The batches that a prepared model is given before it is converted."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calls import watch_calls
from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.compare.tensors import Batch


@dataclass(frozen=True)
class _Calibration:
    batches: BatchStore = field(default_factory=BatchStore)

    def for_copy(self) -> _Calibration:
        return _Calibration(self.batches.snapshot())


def record_calibration(prepared: nn.Module) -> None:
    """Keeps the inputs of its calls from now on. A copy of it starts with the batches so far."""
    state().remember(prepared, _Calibration())
    watch_calls(prepared, _add)


def calibration_of(prepared: nn.Module) -> BatchStore:
    """The batches so far. Later calls do not change them."""
    calibration = state().fact(prepared, _Calibration)
    return calibration.batches.snapshot() if calibration else BatchStore()


def _add(prepared: nn.Module, batch: Batch) -> None:
    if (calibration := state().fact(prepared, _Calibration)) and (run := listener()):
        with run.recording():
            calibration.batches.add(batch)
