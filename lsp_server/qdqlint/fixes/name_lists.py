"""Writes many layer names as comprehensions and loops, and reads those back for the next fix."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product

from qdqlint.fixes.code import Code
from qdqlint.fixes.patterns import NamePattern, is_index, patterns_of, runs_of
from qdqlint.fixes.syntax import unused_name
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.layout import block_of, stands_alone

MOST_SPELLED_OUT = 3
NAME = "\1"
"""Stands for a layer's name, as an expression, in the code that is given to `statements_for`."""
_VARIABLE = "layer_name"
_LONGEST_RANGE = 10_000


def items_for(names: Iterable[str], quote: str) -> list[str]:
    """The arguments of a call, or the items of a list."""
    items = []
    for pattern in patterns_of(names):
        own = pattern.names
        if (
            pattern.parts[1:]
            and len(own) > MOST_SPELLED_OUT
            and re.fullmatch(r"[\w.]+", "".join(own), re.ASCII)
        ):
            items.append(f"*({_comprehension(pattern, quote)})")
        else:
            items += [string_literal(name, quote) for name in own]
    return items


def _comprehension(pattern: NamePattern, quote: str) -> str:
    parts: list[str] = []
    clauses: list[str] = []
    for choices in pattern.parts:
        if not choices[1:]:
            parts.append(choices[0])
            continue
        are_indices = is_index(choices[0])
        start = "i" if are_indices else "part"
        earlier = sum(each.startswith(f"for {start}") for each in clauses)
        variable = f"{start}{earlier + 1 if earlier else ''}"
        values = _numbers(choices) if are_indices else f"({', '.join(quote + x + quote for x in choices)})"
        parts.append(f"{{{variable}}}")
        clauses.append(f"for {variable} in {values}")
    return f"f{quote}{'.'.join(parts)}{quote} {' '.join(clauses)}"


def _numbers(indices: Sequence[str]) -> str:
    items = []
    for run in runs_of(map(int, indices)):
        bounds = f"{run.start}, {run.stop}" if run.start else run.stop
        items += [f"*range({bounds})"] if len(run) > MOST_SPELLED_OUT else list(map(str, run))
    return f"({', '.join(items)})" if items[1:] else items[0].removeprefix("*")


def _list_of(names: Iterable[str], quote: str) -> str:
    items = items_for(names, quote)
    return f"[{items[0][2:-1] if len(items) == 1 and items[0].startswith('*') else ', '.join(items)}]"


def names_in(items: Iterable[ast.expr]) -> list[str] | None:
    """What `items_for` was given. None for code of another form."""
    try:
        return [name for item in items for name in _values(item)]
    except _ComputedError:
        return None


class _ComputedError(Exception):
    """Only running the code would tell its value."""


def _values(item: ast.expr) -> list[str]:
    match item:
        case ast.Constant(str() | int() as value):
            return [str(value)]
        case ast.Starred(inner):
            return _elements(inner)
    raise _ComputedError


def _elements(collection: ast.expr) -> list[str]:
    match collection:
        case ast.List(items) | ast.Tuple(items):
            return [value for item in items for value in _values(item)]
        case ast.Call(ast.Name("range"), [_] | [_, _] as arguments):
            bounds = [value for each in arguments for value in _values(each)]
            if all(is_index(each) and int(each) <= _LONGEST_RANGE for each in bounds):
                return list(map(str, range(*map(int, bounds))))
        case ast.ListComp(ast.JoinedStr(parts), loops) | ast.GeneratorExp(ast.JoinedStr(parts), loops):
            if not any(each.ifs for each in loops):
                variables = [ast.unparse(each.target) for each in loops]
                rounds = product(*(_elements(each.iter) for each in loops))
                return ["".join(_filled(parts, dict(zip(variables, x, strict=True)))) for x in rounds]
    raise _ComputedError


def _filled(parts: Sequence[ast.expr], values: Mapping[str, str]) -> Iterator[str]:
    for part in parts:
        match part:
            case ast.FormattedValue(ast.Name(variable), -1, None) if variable in values:
                yield values[variable]
            case _:
                yield from _values(part)


def statements_for(file: EditableFile | None, by_name: Mapping[str, Code]) -> list[Code]:
    """One for each layer, or a loop where many get the same code. Without a file they are for pasting."""
    quote, variable = '"', _VARIABLE
    if file:
        earlier = (ast.unparse(loop.target) for loop in _earlier_loops(file))
        quote, variable = file.quote, next(earlier, None) or unused_name(file.source, _VARIABLE)
    groups, statements = defaultdict(list), []
    for name, code in by_name.items():
        groups[code].append(name)
    for code, names in groups.items():
        if len(names) > MOST_SPELLED_OUT:
            statements.append(
                having(code, variable).inside(f"for {variable} in {_list_of(names, quote)}:\n    ")
            )
        else:
            statements += [having(code, string_literal(name, quote)) for name in names]
    return statements


def having(code: Code, name: str) -> Code:
    """With the expression `name` in the place of `NAME`."""
    return Code(code.text.replace(NAME, name), code.needs)


def _earlier_loops(file: EditableFile) -> dict[ast.For, list[str]]:
    """Those that `statements_for` wrote, each with its names."""
    found = {}
    for node in file.source.nodes if _VARIABLE in file.source.text else ():
        match node:
            case ast.For(ast.Name(variable), listing, [_], []) if variable.startswith(_VARIABLE):
                if names := names_in([ast.Starred(listing)]):
                    found[node] = names
    return found


def is_in_a_written_loop(file: EditableFile, statement: ast.stmt) -> bool:
    return file.source.parent(statement) in _earlier_loops(file)


def remove_from_loops(
    file: EditableFile, names: Collection[str], is_meant: Callable[[ast.stmt], bool]
) -> None:
    """Takes layers out of the loops of an earlier fix whose one statement `is_meant`."""
    source = file.source
    for loop, listed in _earlier_loops(file).items():
        kept = [name for name in listed if name not in names]
        if len(kept) == len(listed) or not is_meant(loop.body[0]):
            continue
        if kept:
            file.replace(source.span(loop.iter), _list_of(kept, file.quote))
        elif stands_alone(source, loop) and block_of(source, loop)[0] is not loop:
            file.remove(loop)
