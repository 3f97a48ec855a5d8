"""Finds the user's line for a part of a YAML config, whether that is a file or a string in their code."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from typing import Any

from qdqlint.report import Location
from qdqlint.report.yaml_text import scalar_pattern
from qdqlint.worker import capture
from qdqlint.worker.capture.config_files import ConfigFiles, text_of
from qdqlint.worker.capture.usercode import is_user_file, module_files, real_path

_LEAST_LIKENESS = 0.3


class YamlConfig:
    """For a library that reads its config with PyYAML, so that the script's environment has that.

    `given` is a path or the text itself, as the library's `call` got it. `root` is None if it is no YAML.
    """

    def __init__(self, given: str, call: Location | None) -> None:
        import yaml

        self._text = text_of(given) or given
        try:
            self.root: Any = yaml.compose(self._text, yaml.SafeLoader)
        except yaml.YAMLError:  # The library says what is wrong.
            self.root = None
        self._path = capture.state().part(ConfigFiles).keep(self._text)
        self._literal = None if self._path else _likest_literal(self._text, call)

    def location(self, scalar: Any) -> Location | None:
        """Of a key or a value. None for one that the script has filled in."""
        if self._path:
            return Location(self._path, scalar.start_mark.line + 1)
        if not self._literal:
            return None
        start, source = self._literal
        pattern = scalar_pattern(scalar.value)
        earlier = len(pattern.findall(self._text[: scalar.start_mark.index]))
        found = list(pattern.finditer(source))[earlier:]
        return Location(start.path, start.line + source.count("\n", 0, found[0].start())) if found else None


def entries(node: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a mapping, with those that `<<` merges into it."""
    found = []
    for key, value in node.value if node and node.id == "mapping" else ():
        merged = value.value if value.id == "sequence" else [value]
        found += [each for part in merged for each in entries(part)] if key.value == "<<" else [(key, value)]
    return found


def _likest_literal(text: str, call: Location | None) -> tuple[Location, str] | None:
    """Its start and its source. The script may have dedented it, or filled it in.

    Among equals it is the last one before the call.
    """
    wanted = _words(text)

    def rank(found: tuple[Location, str, set[str]]) -> tuple[float, int]:
        start, _, words = found
        is_before = call is not None and start.path == call.path and start.line <= call.line
        return len(words & wanted) / len(words | wanted), start.line * is_before

    files = [call.path] if call else []
    files += (real_path(file) for _, _, file in module_files() if is_user_file(file))
    best = max((each for path in dict.fromkeys(files) for each in _literals(path)), key=rank, default=None)
    return best[:2] if best and rank(best)[0] >= _LEAST_LIKENESS else None


def _literals(path: str) -> Iterator[tuple[Location, str, set[str]]]:
    lines = linecache.getlines(path)
    try:
        tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError):  # A compiled module, or one that has changed since it ran.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = " ".join(x.value for x in parts if isinstance(x, ast.Constant) and type(x.value) is str)
            if ":" in text:
                yield (
                    Location(path, node.lineno),
                    "".join(lines[node.lineno - 1 : node.end_lineno]),
                    _words(text),
                )


def _words(text: str) -> set[str]:
    return set(text.split())
