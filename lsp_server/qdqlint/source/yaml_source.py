"""A YAML file's text, and the choice of a file's language."""

from __future__ import annotations

import re
from functools import cached_property, lru_cache

from qdqlint.report.yaml_text import is_yaml
from qdqlint.source.text import Source, parsed

_COMMENT = re.compile(r"""(?:[^"'#]|"(?:\\.|[^"\\])*"|'[^']*'|(?<=\S)#)*(#.*)""")


class YamlSource(Source):
    """It has no syntax tree, even where Python could read it, so its places follow a diff of lines."""

    is_python = False

    @cached_property
    def tree(self) -> None:
        return None

    @cached_property
    def meaning(self) -> str | None:
        import yaml  # Only once the text has changed.

        try:
            return repr(list(yaml.safe_load_all(self.text)))
        except (yaml.YAMLError, ValueError, RecursionError):
            return self.text

    @cached_property
    def _comments(self) -> dict[int, str]:
        found = ((number, _COMMENT.match(line)) for number, line in enumerate(self.lines, 1) if "#" in line)
        return {number: match[1] for number, match in found if match}


def new_source(path: str, text: str) -> Source:
    return YamlSource(text) if is_yaml(path) else Source(text)


def source_of(path: str, text: str) -> Source:
    """The same object for the same text, so that it is parsed once."""
    return _parsed_yaml(text) if is_yaml(path) else parsed(text)


_parsed_yaml = lru_cache(maxsize=16)(YamlSource)
