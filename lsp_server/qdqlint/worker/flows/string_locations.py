"""Finds the lines on which the user has written a string of a config, such as a pattern."""

from __future__ import annotations

import ast
import contextlib
import linecache
from collections import defaultdict
from functools import cached_property

from qdqlint.report import Location
from qdqlint.report.yaml_text import scalar_pattern
from qdqlint.worker import capture
from qdqlint.worker.capture.config_files import ConfigFiles
from qdqlint.worker.capture.usercode import is_user_file, module_files, real_path

_Strings = dict[str, list[Location]]


class StringLocations:
    """For the config that one call was given. Each method gives the lines in their order."""

    def __init__(self, call: Location | None) -> None:
        self._call = call

    def up_to_the_call(self, text: str) -> list[Location]:
        if not (call := self._call):
            return []
        last = call.call_end[0] if call.call_end else call.line
        return [each for each in self._own.get(text, ()) if each.line <= last]

    def in_yaml(self, text: str) -> list[Location]:
        """In the latest of the user's files that the script has read, and that has it."""
        pattern, files = scalar_pattern(text), capture.state().part(ConfigFiles)
        for path, source in self._yaml:
            lines = enumerate((line.partition(" #")[0] for line in source.split("\n")), 1)
            if found := [Location(path, i) for i, x in lines if x[:1] != "#" and pattern.search(x)]:
                files.sources[path] = source
                return found
        return []

    def anywhere(self, text: str) -> list[Location]:
        """Up to the call, or else further down, in YAML, or in one of the user's other modules."""
        near = self.up_to_the_call(text) or self._own.get(text) or self.in_yaml(text)
        return near or next((each[text] for each in self._others if text in each), [])

    @cached_property
    def _own(self) -> _Strings:
        return _strings_in(self._call.path) if self._call else {}

    @cached_property
    def _yaml(self) -> list[tuple[str, str]]:
        return list(capture.state().part(ConfigFiles).texts())

    @cached_property
    def _others(self) -> list[_Strings]:
        return [_strings_in(real_path(file)) for _, _, file in module_files() if is_user_file(file)]


def _strings_in(path: str) -> _Strings:
    found = defaultdict(list)
    with contextlib.suppress(SyntaxError, ValueError):  # A compiled module, or one that has changed since.
        nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
        strings = [(x.lineno, x.value) for x in nodes if isinstance(x, ast.Constant) and type(x.value) is str]
        for line, text in sorted(strings):
            found[text].append(Location(path, line))
    return dict(found)
