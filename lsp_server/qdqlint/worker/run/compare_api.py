"""Measures two models in the caller's own process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from qdqlint.report import Conversion
from qdqlint.report.messages import MeasureSettings
from qdqlint.worker import capture
from qdqlint.worker.analysis.analysis import Analysis
from qdqlint.worker.analysis.script_state import script_state_set_aside
from qdqlint.worker.capture.failures import UserCodeError
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.given_models import conversion_of

RAISES_FOR_THE_SCRIPT = True


def measure(float_model: nn.Module, quantized_model: nn.Module, inputs: Any) -> Conversion:
    for name, model in (("float_model", float_model), ("quantized_model", quantized_model)):
        if not isinstance(model, nn.Module):
            raise TypeError(f"{name} must be an nn.Module, not {type(model).__name__}")
    if float_model is quantized_model:
        raise ValueError("both models are the same object; quantize a `copy.deepcopy` of the float model")
    is_single = isinstance(inputs, Tensor | tuple | Mapping) or not isinstance(inputs, Iterable)
    batches = [Batch.of(item).cloned() for item in ([inputs] if is_single else inputs)]
    if not batches:
        raise ValueError("`inputs` is empty")

    listener = capture.listener()
    with capture.paused(), script_state_set_aside():
        try:
            captured = conversion_of(float_model, quantized_model, batches)
        except UserCodeError as error:
            raise ValueError(str(error)) from error.__cause__
        analysis = Analysis(
            captured, 1, MeasureSettings(len(batches)), "candidates", lambda message, fraction: None
        )
        analysis.start()
        analysis.add_candidates()
    if listener:
        listener.compared(analysis.result)
    return analysis.result
