"""Ends a forked run as the interpreter would, but for the second that it takes to tear down torch."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import threading
from os import _exit  # The script gets another one.
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

from qdqlint.worker.capture.usercode import is_project_file, module_files

_KEPT = (type, ModuleType, FunctionType, BuiltinFunctionType, str, int, float)


def exit_quickly(has_imported_libraries: bool) -> NoReturn:
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _release_user_modules()
    if has_imported_libraries:  # The files that they opened are then the run's too.
        gc.unfreeze()
    for file in (*_unfrozen_files(), sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # It is closed, was never opened, or is the script's own kind.
            file.flush()
    ctypes.CDLL(None).fflush(None)
    _exit(0)


def _unfrozen_files() -> list[Any]:
    objects = gc.get_objects()
    kinds = {id(each): each for each in map(type, objects)}  # A metaclass may forbid hashing.
    wanted = {key for key, kind in kinds.items() if issubclass(kind, io.IOBase)}
    return [each for each in objects if id(type(each)) in wanted]


def _release_user_modules() -> None:
    """Runs the finalizers of the script's objects, while the code that they use still exists."""
    for _, module, file in reversed(module_files()):
        if is_project_file(file):
            namespace = module.__dict__
            for name in reversed(list(namespace)):
                if not name.startswith("__") and not issubclass(type(namespace[name]), _KEPT):
                    namespace[name] = None
    gc.collect()
