"""The user's YAML files that a config came from. The report carries them as it does the code."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from qdqlint.report.size_limits import MOST_SOURCE_BYTES
from qdqlint.report.yaml_text import is_yaml
from qdqlint.worker.capture.native_io import Intent
from qdqlint.worker.capture.usercode import is_project_file


class ConfigFiles:
    """A part of the run's state. A file that the script writes is its output, and not the user's text."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        """Those that a location refers to."""
        self._is_input: dict[str, bool] = {}

    def opened(self, path: str, intent: Intent) -> None:
        if is_yaml(path):
            path = os.path.realpath(path)
            self._is_input[path] = intent == "read" and self._is_input.get(path, True)

    def texts(self) -> Iterator[tuple[str, str]]:
        """The user's own files that the script has read, the latest first, each with its text."""
        for path, is_input in reversed(list(self._is_input.items())):
            if is_input and is_project_file(path) and (text := text_of(path)):
                yield path, text

    def keep(self, text: str) -> str | None:
        """The path of the file that this text was read from, if it is one of the user's."""
        for path, found in self.texts():
            if found == _unmarked(text):
                self.sources[path] = found
                return path
        return None


def text_of(path: str) -> str | None:
    """As the script would read it, which in a trial is with the edit. None for what is no such file."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MOST_SOURCE_BYTES:
            return None
        return _unmarked(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def _unmarked(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
