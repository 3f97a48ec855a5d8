"""The arguments that give a candidate's format, as code."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence

from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.arguments import Update
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.report import Layer
from qdqlint.rules.fix_types import Parameter
from qdqlint.source.edits import Import, string_literal


def new_format(change: ConfigChange, layers: Sequence[Layer]) -> dict[str, ast.expr]:
    """The arguments of a config that give these layers the new default."""
    candidates = (layer.candidate(key) for key in change.everywhere[-1:] for layer in layers)
    call = ast.parse(f"f({next((each.spelling for each in candidates if each), '')})")
    return {each.arg: each.value for each in ast.walk(call) if isinstance(each, ast.keyword) and each.arg}


def code_of(value: ast.expr, quote: str = '"') -> Code:
    if isinstance(value, ast.Constant):
        return Code(string_literal(value.value, quote) if isinstance(value.value, str) else repr(value.value))
    return Code(ast.unparse(value), (Import("torch"),))


def updates_of(
    values: Mapping[Parameter, ast.expr],
    defaults: Mapping[str, str],
    given: Callable[[Parameter], ast.expr | None],
    quote: str,
) -> dict[Parameter, Update]:
    """Without those that are the default, and that the script has not `given`."""
    return {
        each: code_of(value, quote)
        for each, value in values.items()
        if ast.unparse(value) != defaults.get(each.keyword) or given(each)
    }
