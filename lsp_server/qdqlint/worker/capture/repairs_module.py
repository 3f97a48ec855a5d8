"""Sees the import of the repair functions, which a fix copies into a file of the user's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from qdqlint.worker.capture.patching import observe, when_imported, wrap
from qdqlint.worker.capture.usercode import is_repairs_file

_Callback = Callable[[ModuleType], None]


def when_repairs_imported(callback: _Callback) -> None:
    """Calls back with each such module, under whatever name and from whatever folder it is loaded."""
    when_imported("qdqlint.repairs", callback)
    observe(SourceFileLoader, "create_module", partial(_created, callback))


def _created(callback: _Callback, loader: SourceFileLoader, spec: ModuleSpec) -> None:
    def execute(real: _Callback, module: ModuleType) -> None:
        real(module)
        callback(module)

    if is_repairs_file(loader.path):
        wrap(loader, "exec_module", execute)
