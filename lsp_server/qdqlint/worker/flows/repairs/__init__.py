"""The script's calls of `repair_prepared` and `repair_quantized`, from its own copy of them or from ours."""

from __future__ import annotations

from types import ModuleType

from qdqlint.worker.capture.repairs_module import when_repairs_imported


def watch_repairs() -> None:
    when_repairs_imported(_wrap)


def _wrap(module: ModuleType) -> None:
    from qdqlint.worker.flows.repairs import prepared, quantized
    from qdqlint.worker.flows.wrapping import wrap_optional

    wrap_optional(module, "repair_prepared", prepared.repairing)
    wrap_optional(module, "float_weights", quantized.announcing)
    wrap_optional(module, "repair_quantized", quantized.repairing)
