"""Changes a library's names at the moment of its import, before anyone else can take a reference."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[..., Any]
"""Gets the real function first, then the arguments that were meant for it."""


class UnsupportedVersionError(Exception):
    """A library is not built the way that its adapter expects."""


class _Finder:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, real: Callable[[ModuleType], None], module: ModuleType) -> None:
        real(module)
        for callback in self.callbacks.pop(module.__name__, ()):
            callback(module)


_finder = _Finder()


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.callbacks[name].append(callback)


def wrap(owner: Any, name: str, around: Around) -> None:
    real = getattr(owner, name)

    @functools.wraps(real, updated=() if isinstance(real, type) else functools.WRAPPER_UPDATES)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(real, *args, **kwargs)

    setattr(owner, name, wrapper)


def wrap_if_present(owner: Any, name: str, around: Around) -> None:
    """For names that only some releases have. `name` may be dotted."""
    *parents, name = name.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if hasattr(owner, name):
        wrap(owner, name, around)
