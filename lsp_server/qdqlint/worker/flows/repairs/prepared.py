"""Wraps `repair_prepared`, and keeps the float tensors that it replaces by rounded and corrected ones."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.replaced_tensors import float_tensors, keep_replaced, tensors_of
from qdqlint.worker.flows.repairs.repair_call import RepairCall
from qdqlint.worker.flows.wrapping import attempt


def repairing(run: Listener, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (call := RepairCall.of(real, args, kwargs, batches_at=1)):
        return real(*args, **kwargs)
    floats: dict[str, Tensor] = {}
    result = call.make(run, lambda _: floats.update(tensors_of(call.model) | float_tensors(call.model)))
    attempt(run, keep_replaced, call.model, floats)
    return result
