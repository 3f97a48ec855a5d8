"""Follows a model from the user's float one to the one that the script calls, and checks each step."""

from __future__ import annotations

from types import ModuleType

from qdqlint.worker.capture.patching import OPTIONAL, adapting, when_imported
from qdqlint.worker.capture.repairs_module import when_repairs_imported


def watch_steps() -> None:
    """After `watch_libraries`, so that these wrappers lie outside those of the flows."""
    with adapting("torch", OPTIONAL):
        when_imported("torch", _install)
        when_repairs_imported(_wrap_repairs)


def _install(torch: ModuleType) -> None:
    from qdqlint.worker.history import hooks

    hooks.install()


def _wrap_repairs(module: ModuleType) -> None:
    from qdqlint.worker.history import hooks

    hooks.wrap_repairs(module)
