"""Lets a trial import the files that its edit would create."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from qdqlint.worker.capture.file_hooks import file_hooks_off


class NewModuleFinder:
    """Finds one where Python would, if it were on disk. `UserScript` gives the loader its text."""

    def __init__(self, paths: Collection[str]) -> None:
        with file_hooks_off():
            self._paths = {path for path in paths if not os.path.exists(path)}
        self._files = set(map(os.path.basename, self._paths))

    def install(self) -> None:
        if self._paths:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (file := f"{name.rpartition('.')[2]}.py") not in self._files:
            return None
        for folder in sys.path if path is None else path:
            if (origin := os.path.realpath(os.path.join(folder, file))) in self._paths:
                return importlib.util.spec_from_file_location(name, origin)
            if (earlier := PathFinder.find_spec(name, [folder])) and earlier.loader:
                break
        return None
