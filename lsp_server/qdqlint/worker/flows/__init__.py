"""One adapter for each quantization API. Every use of a library's private names sits in its adapter."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from qdqlint.worker.capture import native_io
from qdqlint.worker.capture.patching import OPTIONAL, adapting, when_imported


def watch_libraries() -> None:
    """Imports nothing itself: the script may have to set up its environment before torch loads."""
    with adapting("torch", OPTIONAL):
        native_io.install()
    when_imported("torch", _watch_torch)


def work_ahead() -> None:
    """Does once, in a warm worker, what the imported libraries would do anew in each run."""
    if "torch" in sys.modules:
        with adapting("executorch", OPTIONAL):  # If this fails, runs only take longer.
            from qdqlint.worker.flows.pt2e import patterns

            patterns.export_ahead()


def _watch_torch(torch: ModuleType) -> None:
    with adapting("torch"):
        from qdqlint.worker.capture.constructions import follow_copies, record_constructions

        follow_copies()
        record_constructions()
    for flow in ("pt2e", "torchao", "eager", "fx"):
        with adapting("torch", flow):  # A torch that drops one API leaves the others working.
            importlib.import_module(f"{__name__}.{flow}.hooks").install()
