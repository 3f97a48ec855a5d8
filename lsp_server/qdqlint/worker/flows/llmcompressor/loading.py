"""Notices a checkpoint of compressed-tensors that the script loads, so as to say how to measure it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.loaded_models import note_loaded
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.wrapping import wrap_optional


def wrap_quantizer(library: ModuleType) -> None:
    wrap_optional(library, "CompressedTensorsHfQuantizer.postprocess_model", _loaded)


def _loaded(run: Listener, real: Any, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    note_loaded("llmcompressor", model, user_location())
    return real(quantizer, model, *args, **kwargs)
