"""One call of `quantize_`, or one load under a `TorchAoConfig`, and the rules that it was given."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, Literal

from qdqlint.report import Location
from qdqlint.report.conversion import Scope
from qdqlint.worker.capture.sidetable import SideTable

built_at: SideTable[Location | None] = SideTable(copied=lambda location: location)
"""Where each `FqnToConfig` and `TorchAoConfig` was made."""


@dataclass(frozen=True, eq=False)
class Rule:
    scope: Scope
    pattern: str
    location: Location | None
    excludes: bool = False
    group_size: int | None = None
    skipped: Collection[str] | None = None
    """For an entry of `modules_to_not_convert`, the modules that transformers takes it to mean."""

    def matches(self, name: str) -> bool:
        if self.skipped is not None:
            return name in self.skipped
        if self.scope == "regex":
            return re.fullmatch(self.pattern.removeprefix("re:"), name) is not None
        return self.scope == "name" and self.pattern == name


@dataclass(eq=False)
class Step:
    """Its names are relative to the module that it was applied to."""

    dialect: Literal["quantize_", "transformers", "qat", "rescaling"]
    location: Location | None
    """The call that takes the config."""
    called_at: Location | None
    rules: Sequence[Rule]
    offered: Collection[str]
    """The modules that the default rule, or the `filter_fn`, applies to."""
    quantized: Collection[str]
    spared: Collection[str] = ()
    """Those that transformers keeps in float on its own account."""
    is_reported: bool = False
    order: int = field(default_factory=count().__next__)

    def claims(self, name: str, parameters: Sequence[str]) -> list[Rule]:
        """The rules that select a module, the winner first."""
        paths = [f"{name}.{parameter}".removeprefix(".") for parameter in parameters]

        def rank(rule: Rule) -> int | None:
            by_parameter = any(map(rule.matches, paths))
            if rule.scope in ("global", "filter"):
                return 6 if name in self.offered else None
            if not (by_parameter or rule.matches(name)):
                return None
            if rule.scope == "name":
                return 0 if rule.skipped is not None else 1 if by_parameter else 2
            if self.dialect == "transformers" or not by_parameter:
                return 5
            # torchao goes on past a parameter's regex that maps to None.
            return 4 if rule.excludes else 3

        ranks = {rule: found for rule in self.rules if (found := rank(rule)) is not None}
        return sorted(ranks, key=ranks.__getitem__)


def rules_of(config: Any, location: Location | None, filtered: bool = False) -> list[Rule]:
    if not hasattr(config, "fqn_to_config"):
        scope: Scope = "filter" if filtered else "global"
        return [Rule(scope, "filter_fn" if filtered else "", location, group_size=_group_size(config))]
    home = built_at.get(config) or location
    return [
        Rule(
            "global" if key == "_default" else "regex" if key.startswith("re:") else "name",
            key,
            line_of(key, home),
            excludes=value is None,
            group_size=_group_size(value),
        )
        for key, value in config.fqn_to_config.items()
    ]


def _group_size(config: Any) -> int | None:
    return getattr(getattr(config, "base_config", config), "group_size", None)


def line_of(key: str, home: Location | None) -> Location | None:
    """Where the call at `home` spells `key`, or else the last line before it that does."""
    if home is None:
        return None
    last = home.call_end[0] if home.call_end else home.line
    lines = [line for text, line in _strings(home.path) if text == key and line <= last]
    return Location(home.path, max(lines)) if lines and max(lines) != home.line else home


@cache
def _strings(path: str) -> list[tuple[object, int]]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    return [(node.value, node.lineno) for node in ast.walk(tree) if isinstance(node, ast.Constant)]
