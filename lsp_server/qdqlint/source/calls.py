"""Reads the arguments of a call."""

from __future__ import annotations

import ast


def unpacks(call: ast.Call) -> bool:
    """Whether it has `*args` or `**kwargs`, which hide what it passes."""
    is_starred = any(isinstance(each, ast.Starred) for each in call.args)
    return is_starred or any(each.arg is None for each in call.keywords)


def changed_arguments(old: ast.expr, code: str) -> list[tuple[ast.expr, str]]:
    """Each with its new code. There are none unless both call the same, with the same keywords."""
    new = ast.parse(code, mode="eval").body
    if not (isinstance(old, ast.Call) and isinstance(new, ast.Call)) or unpacks(old) or unpacks(new):
        return []
    before, after = (dict(enumerate(x.args)) | {k.arg: k.value for k in x.keywords} for x in (old, new))
    if ast.dump(old.func) != ast.dump(new.func) or before.keys() != after.keys():
        return []
    changed = (key for key in before if ast.dump(before[key]) != ast.dump(after[key]))
    return [(before[key], ast.get_source_segment(code, after[key]) or "") for key in changed]
