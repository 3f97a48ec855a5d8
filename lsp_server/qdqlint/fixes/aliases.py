"""Spells a library's names as the user's file does, such as `tq.QConfig` after `import ... as tq`."""

from __future__ import annotations

import ast
import re

from qdqlint.fixes.code import Code
from qdqlint.source.edits import Import
from qdqlint.source.text import Source

_STRING_OR_NAME = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1|(?<![\w.])\w+\b(?!=)""")


def with_aliases(code: Code, source: Source, above: ast.stmt) -> Code:
    """`above` is the top-level statement that gets the code."""
    aliases = _aliases(source, above)
    qualified = {
        need: f"{aliases[need.module]}.{need.name}"
        for need in code.needs
        if isinstance(need, Import)
        and need.name
        and need.module in aliases
        and need.name not in source.top_level_names
    }
    by_name = {need.name: text for need, text in qualified.items()}
    text = _STRING_OR_NAME.sub(lambda found: by_name.get(found[0], found[0]), code.text)
    return Code(text, tuple(need for need in code.needs if need not in qualified))


def _aliases(source: Source, above: ast.stmt) -> dict[str, str]:
    """By module. One that the file also takes names from, or whose alias it reuses, has none."""
    assert source.tree
    earlier = [each for each in source.tree.body if each.lineno < above.lineno]
    names = (alias for each in earlier if isinstance(each, ast.Import) for alias in each.names)
    aliases = {alias.name: alias.asname for alias in names if alias.asname}
    if not aliases:
        return {}
    taken_from = {each.module for each in earlier if isinstance(each, ast.ImportFrom)}
    reused = {each.arg for each in ast.walk(source.tree) if isinstance(each, ast.arg)}
    reused |= {x.id for x in source.nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    return {module: name for module, name in aliases.items() if not (module in taken_from or name in reused)}
