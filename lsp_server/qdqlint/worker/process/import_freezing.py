"""Keeps the cycle collector from walking the libraries again and again, in a run that imports them itself.

Importing torch and its kin makes a million objects that live to the end, and each full collection visits all.
"""

from __future__ import annotations

import ast
import gc
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from itertools import takewhile
from types import ModuleType

from qdqlint.worker.capture.usercode import user_location

_EVERY_MODULES = 50


class ImportFreezer:
    """Freezes what exists, for as long as none of the user's code has run but the script's leading imports.

    So none of the user's objects is frozen, which would keep one in a cycle from ever being freed.
    """

    def __init__(self) -> None:
        self._files = 0
        self._last_line = 0
        self._modules = len(sys.modules)

    def note_source(self, source: str) -> None:
        """Gets the text of each user file before it runs. The first is the script."""
        self._files += 1
        self._last_line = _end_of_leading_imports(source) if self._files == 1 else 0
        if self._last_line:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Finds nothing. It only hears of each import."""
        if self._last_line and len(sys.modules) >= self._modules + _EVERY_MODULES:
            self._modules = len(sys.modules)
            if (place := user_location()) and place.line <= self._last_line:
                gc.collect()
                gc.freeze()
        return None


def _end_of_leading_imports(source: str) -> int:
    """The last line that has only imports up to its end, after any docstring. 0 if there is none."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Compiling the script gives them.
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # It raises these too.
        return 0
    body = module.body[ast.get_docstring(module) is not None :]
    imports = list(takewhile(lambda each: isinstance(each, ast.Import | ast.ImportFrom), body))
    if not imports:
        return 0
    return min([imports[-1].end_lineno or 0, *(each.lineno - 1 for each in body[len(imports) :])])
