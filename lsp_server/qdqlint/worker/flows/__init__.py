"""One adapter for each quantization API. Every use of a library's private names sits in its adapter."""

from __future__ import annotations

import sys
from types import ModuleType

from qdqlint.worker.capture.dependencies import watch_native_io
from qdqlint.worker.capture.patching import when_imported


def watch_libraries() -> None:
    """Imports nothing itself: the script may have to set up its environment before torch loads."""
    watch_native_io()
    when_imported("torch", _watch_torch)


def work_ahead() -> None:
    """Does once, in a warm worker, what the imported libraries would do anew in each run."""
    if "torch" in sys.modules:
        from qdqlint.worker.flows.pt2e import patterns

        patterns.export_ahead()


def _watch_torch(torch: ModuleType) -> None:
    from qdqlint.worker.capture.constructions import record_constructions
    from qdqlint.worker.capture.sidetable import follow_copies
    from qdqlint.worker.flows.eager import hooks as eager
    from qdqlint.worker.flows.fx import hooks as fx
    from qdqlint.worker.flows.pt2e import hooks as pt2e
    from qdqlint.worker.flows.torchao import hooks as torchao

    follow_copies(torch)
    record_constructions()
    pt2e.install()
    torchao.install()
    eager.install()
    fx.install()
