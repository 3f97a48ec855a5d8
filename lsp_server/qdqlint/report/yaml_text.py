"""What the worker and the session both know of YAML without parsing it."""

from __future__ import annotations

import re

_SUFFIXES = (".yaml", ".yml", ".json")
_SPELLINGS = {"\\": r"\\+", "'": r"(?:\\*')+", '"': r'\\*"', "{": r"\{+", "}": r"\}+"}
"""YAML may escape these, and so may the Python string around it."""


def is_yaml(path: str) -> bool:
    """JSON is YAML too."""
    return path.lower().endswith(_SUFFIXES)


def scalar_pattern(value: str) -> re.Pattern[str]:
    """Finds a whole key or value with its quotes, in a YAML file or in the source of a Python string."""
    body = "".join(_SPELLINGS.get(each) or re.escape(each) for each in re.sub(r"\\+", r"\\", value))
    plain = rf"(?<![^\s,\[{{]){body}(?=:?(?:[\s,\]}}]|\\n|['\"]+(?:[\s,)]|$)|$))"
    return re.compile(rf"(?P<quote>\\?['\"]){body}(?P=quote)|{plain}")
