"""Spells a library's names as the user's file needs them, such as `tq.QConfig` after `import ... as tq`."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from functools import lru_cache

from qdqlint.fixes.code import Code, Definition, Need
from qdqlint.fixes.syntax import top_level_statement
from qdqlint.source.edits import Import
from qdqlint.source.text import Source

_STRING_OR_NAME = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1|(?<![\w.])\w+\b(?!=)""")


def respelled(code: Code, source: Source, place: ast.AST) -> Code:
    """`place` is the node that gets the code."""
    return _respelled(code, source, _aliases(source, top_level_statement(source, place)))


def _respelled(code: Code, source: Source, aliases: Mapping[str, str]) -> Code:
    needs: list[Need] = []
    spellings: dict[str, str] = {}
    for need in code.needs:
        match need:
            case Definition(name, text, imports):
                new = _respelled(Code(text, imports), source, aliases)
                needs.append(Definition(name, new.text, tuple(x for x in new.needs if isinstance(x, Import))))
            case Import(name=str(name)) if isinstance(source.top_level_names.get(name), ast.ImportFrom):
                needs.append(need)
            case Import(module, str(name)) if module in aliases:
                spellings[name] = f"{aliases[module]}.{name}"
            case Import(module, str(name)) if name in source.top_level_names:
                spellings[name] = f"{module}.{name}"  # The user has a `Quantizer` of their own, for one.
                needs.append(Import(module))
            case _:
                needs.append(need)
    return Code(_STRING_OR_NAME.sub(lambda found: spellings.get(found[0], found[0]), code.text), tuple(needs))


@lru_cache(maxsize=16)
def _aliases(source: Source, above: ast.stmt) -> Mapping[str, str]:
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
