"""Arm's VGF backend."""

from __future__ import annotations

import importlib
from typing import Any

from qdqlint.worker.backends.delegates.backend import PartitionDetails
from qdqlint.worker.backends.delegates.tosa import CompiledFromTosa
from qdqlint.worker.backends.layer_map import LayerMap


class Vgf(CompiledFromTosa):
    """Arm's graph format for Vulkan."""

    compiler = "vgf.backend", "VgfBackend._compile_tosa_flatbuffer"

    def missing_compiler(self) -> str | None:
        converter = importlib.import_module("executorch.backends.arm.vgf.model_converter")
        if converter.find_model_converter_binary():
            return None
        return "Arm's `model-converter` is not on the PATH: pip install 'executorch[vgf]'"

    def cannot_run_serialized(self, target: str) -> str:
        return (
            "A VGF program runs only on a Vulkan driver with the ML extensions, or on the ML emulation "
            "layer for Vulkan, in a runner that is built for it."
        )

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        details = super().inspect(partition, layer_map, estimates, files)
        flatbuffer, _ = self.tosa_of(partition)
        details.files = {".tosa": flatbuffer, ".vgf": bytes(partition.processed_bytes)} | details.files
        return details
