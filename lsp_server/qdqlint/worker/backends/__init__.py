"""Follows a model through ExecuTorch, which is only ever imported after the script has imported it."""

from __future__ import annotations

from types import ModuleType

from qdqlint.worker.capture.patching import adapting, when_imported


def watch_backends() -> None:
    """After `watch_libraries`, so that these wrappers lie outside those of the flows."""
    with adapting("torch", "lowering"):
        when_imported("torch", _install)


def _install(torch: ModuleType) -> None:
    from qdqlint.worker.backends import hooks, pt2e_stages, runtime_calls
    from qdqlint.worker.backends.delegates.registry import BACKENDS

    pt2e_stages.install()
    hooks.install()
    runtime_calls.install()
    for backend in BACKENDS.values():
        backend.install()
