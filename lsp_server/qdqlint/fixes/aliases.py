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


def _respelled(code: Code, source: Source, aliases: Mapping[Import, str]) -> Code:
    needs: list[Need] = []
    spellings: dict[str, str] = {}
    for need in code.needs:
        match need:
            case Definition(name, text, imports):
                new = _respelled(Code(text, imports), source, aliases)
                needs.append(Definition(name, new.text, tuple(x for x in new.needs if isinstance(x, Import))))
            case Import(name=str(name)) if isinstance(source.top_level_names.get(name), ast.ImportFrom):
                needs.append(need)
            case Import(name=str(name)) if need in aliases:
                spellings[name] = aliases[need]
            case Import(module, str(name)) if Import(module) in aliases:
                spellings[name] = f"{aliases[Import(module)]}.{name}"
            case Import(module, str(name)) if name in source.top_level_names:
                spellings[name] = f"{module}.{name}"  # The user has a `Quantizer` of their own, for one.
                needs.append(Import(module))
            case _:
                needs.append(need)
    return Code(_STRING_OR_NAME.sub(lambda found: spellings.get(found[0], found[0]), code.text), tuple(needs))


@lru_cache(maxsize=16)
def _aliases(source: Source, above: ast.stmt) -> Mapping[Import, str]:
    """A module that the file also takes names from has none, and nor has anything whose alias it reuses."""
    assert source.tree
    earlier = [each for each in source.tree.body if each.lineno < above.lineno]
    taken_from = {each.module for each in earlier if isinstance(each, ast.ImportFrom)}
    aliases: dict[Import, str] = {}
    modules: dict[str, str] = {}
    for statement in earlier:
        match statement:
            case ast.Import(names):
                modules |= {x.name: x.asname for x in names if x.asname}
            case ast.ImportFrom(str(module), names, 0):
                aliases |= {Import(module, x.name): x.asname for x in names if x.asname}
                modules |= {f"{module}.{x.name}": x.asname or x.name for x in names}
    aliases |= {Import(module): name for module, name in modules.items() if module not in taken_from}
    if not aliases:
        return {}
    reused = {each.arg for each in ast.walk(source.tree) if isinstance(each, ast.arg)}
    reused |= {x.id for x in source.nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    return {imported: name for imported, name in aliases.items() if name not in reused}
