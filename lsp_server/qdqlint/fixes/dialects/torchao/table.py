"""The dict of an `FqnToConfig`: its keys and which of them wins a layer."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from qdqlint.fixes.dialects.arguments import is_in_reach
from qdqlint.fixes.patterns import patterns_of
from qdqlint.fixes.syntax import argument, resolved
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.ranges import callee, unaliased_callee

DEFAULT = "_default"
_REGEX = "re:"


@dataclass(frozen=True)
class Selector:
    """Makes and reads the keys for one call. A name is a module's, or a parameter's for transformers."""

    names: Collection[str]
    """All that the model has."""
    is_loading: bool

    def keys(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Each with the names that it selects."""
        found = ((each, each.names) for each in patterns_of(names, self.names))
        return {_REGEX + each.regex if own[1:] else exact_key(own[0]): own for each, own in found}

    def winner(self, keys: Collection[str], name: str) -> str | None:
        """The key, other than the default, whose config the layer gets."""
        module = name.removesuffix(".weight")
        weight = f"{module}.weight"
        exact = [key for key in (weight, module) if key in keys and key != DEFAULT]
        regexes = [key for key in keys if _matches(key, weight) or _matches(key, module)]
        return next(iter(exact or sorted(regexes, key=lambda key: not self.beats_regexes(key, name))), None)

    def beats_regexes(self, key: str, name: str) -> bool:
        """`quantize_` tries those for parameters first. For transformers only their order counts."""
        return not is_regex(key) or (not self.is_loading and _matches(key, f"{name}.weight"))


def is_regex(key: str) -> bool:
    return key.startswith(_REGEX)


def _matches(key: str, name: str) -> bool:
    return is_regex(key) and bool(re.fullmatch(key.removeprefix(_REGEX), name))


def exact_key(name: str) -> str:
    """`FqnToConfig` would take some names for a pattern, or for the default."""
    return _REGEX + re.escape(name) if is_regex(name) or name == DEFAULT else name


def key_literal(key: str, quote: str) -> str:
    is_plain = key.isascii() and key.isprintable() and quote not in key and not key.endswith("\\")
    return f"r{quote}{key}{quote}" if is_regex(key) and is_plain else string_literal(key, quote)


def written_table(file: EditableFile, given: ast.expr) -> ast.Dict | None:
    """The dict that the config is made of, if the file writes it out."""
    made = resolved(file.source, given)
    if not isinstance(made, ast.Call) or not unaliased_callee(file.source, made).endswith("FqnToConfig"):
        return None
    table = argument(made, 0, "fqn_to_config", "module_fqn_to_config")
    table = table and resolved(file.source, table)
    if isinstance(table, ast.Call) and callee(table) == "OrderedDict":
        table = argument(table, 0)
    return table if isinstance(table, ast.Dict) and table.values and is_in_reach(file, table, given) else None
