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
from typing import NoReturn

from qdqlint.worker.capture.usercode import is_project_file, module_files

_KEPT = (type, ModuleType, FunctionType, BuiltinFunctionType, str, int, float)


def exit_quickly() -> NoReturn:
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _release_user_modules()
    # The libraries' objects are frozen, so this sees only the files that the run left open.
    files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # It is closed, was never opened, or is the script's own kind.
            file.flush()
    ctypes.CDLL(None).fflush(None)
    _exit(0)


def _release_user_modules() -> None:
    """Runs the finalizers of the script's objects, while the code that they use still exists."""
    for _, module, file in reversed(module_files()):
        if is_project_file(file):
            namespace = module.__dict__
            for name in reversed(list(namespace)):
                if not name.startswith("__") and not issubclass(type(namespace[name]), _KEPT):
                    namespace[name] = None
    gc.collect()
