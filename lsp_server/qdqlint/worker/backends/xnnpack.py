"""XNNPACK, and any other backend that is built into the ExecuTorch runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qdqlint.worker.backends import runtime
from qdqlint.worker.backends.backend import Contents
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.backends.sites import Sites


@dataclass(frozen=True)
class BuiltIn:
    name: str
    runs_on: str = runtime.NAME

    def target(self, compile_specs: Mapping[str, bytes]) -> str:
        return ""

    def missing_compiler(self) -> str | None:
        return None

    def cannot_run_serialized(self, target: str) -> str | None:
        return None

    def load(self, partition: Any) -> Callable[[Leaves], Leaves]:
        inputs = Program.of_export(partition.original_module).inputs
        pte = partition.buffer(extract_delegate_segments=True)
        return runtime.load(pte, "forward", inputs, [partition.backend_id], {})

    def inspect(self, partition: Any, sites: Sites, estimates: bool, files: bool) -> Contents:
        return Contents()


BACKENDS = {"XnnpackBackend": BuiltIn("XNNPACK")}
