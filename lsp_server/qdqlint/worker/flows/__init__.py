"""The registry of flows. A flow is a folder, which holds every use of its library's private names."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from qdqlint.worker.capture import native_io
from qdqlint.worker.capture.patching import OPTIONAL, adapting, when_imported
from qdqlint.worker.flows.repairs import watch_repairs

Hook = Callable[[ModuleType], None] | str
"""Wraps the functions of a library's module. As "module:function", it is imported only when it is needed."""

FLOWS = (
    "pt2e",
    "torchao",
    "eager",
    "fx",
    "llmcompressor",
    "bitsandbytes",
    "modelopt",
)
"""The folders whose `HOOKS` the worker registers."""


def register(flow: str, hooks: Mapping[str, Hook]) -> None:
    """Adds a flow. Each hook is called with the module that its key names, once the script has imported it.

    What a hook raises is reported as a gap of this flow, and leaves the others working.
    """
    with adapting("torch", flow):
        for module, hook in hooks.items():
            _run_on_import(module, hook)


def watch_libraries() -> None:
    """Imports no library: the script may have to set up its environment before torch loads."""
    with adapting("torch", OPTIONAL):
        native_io.install()
    when_imported("torch", _watch_modules)
    _run_on_import("transformers.generation.utils", f"{__name__}.in_place.language_models:wrap_generate")
    for flow in FLOWS:
        register(flow, importlib.import_module(f"{__name__}.{flow}").HOOKS)
    watch_repairs()


def imported_libraries() -> list[Any]:
    """The `InPlaceLibrary` of each flow that has `READERS`, if the package that it is for is imported."""
    folders = (importlib.import_module(f"{__name__}.{flow}") for flow in FLOWS)
    readers = (each for folder in folders for each in getattr(folder, "READERS", {}).items())
    return [pkgutil.resolve_name(name)() for package, name in readers if package in sys.modules]


def work_ahead() -> None:
    """Does once, in a warm worker, what the imported libraries would do anew in each run."""
    if "torch" in sys.modules:
        with adapting("executorch", OPTIONAL):  # If this fails, runs only take longer.
            from qdqlint.worker.flows.pt2e import patterns

            patterns.export_ahead()


def _run_on_import(name: str, hook: Hook) -> None:
    def run(module: ModuleType) -> None:
        (pkgutil.resolve_name(hook) if isinstance(hook, str) else hook)(module)

    if name.startswith("torch."):  # A hook needs all of torch, and torch imports its own parts on the way.
        when_imported("torch", lambda torch: when_imported(name, run))
    else:
        when_imported(name, run)


def _watch_modules(torch: ModuleType) -> None:
    from qdqlint.worker.capture.constructions import follow_copies, record_constructions

    follow_copies()
    record_constructions()
