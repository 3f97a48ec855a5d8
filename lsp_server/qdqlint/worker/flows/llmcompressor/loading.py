"""Notices a checkpoint of compressed-tensors that the script loads, so as to say how to measure it."""

from __future__ import annotations

from functools import partial
from types import ModuleType

from qdqlint.worker.flows.in_place.entry_points import noting_load
from qdqlint.worker.flows.wrapping import wrap_optional


def wrap_quantizer(library: ModuleType) -> None:
    """transformers imports it whether or not compressed-tensors is installed."""
    noting = partial(noting_load, "llmcompressor")
    wrap_optional(library, "CompressedTensorsHfQuantizer.postprocess_model", noting)
