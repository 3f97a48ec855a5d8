"""Edits a config that is a plain argument of a call: a list of names, a dict by name, or one value."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from qdqlint.fixes.builder import FoundCall, NotEditableError, or_paste
from qdqlint.fixes.code import ORIGINAL, Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument, is_call_of, resolved, scope_of
from qdqlint.report import Location
from qdqlint.rules.fix_types import Parameter
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.layout import inline
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

Update = list[str] | dict[str, Code] | Code
"""Names to add to a list, entries to set in a dict, or a new value."""


def update_arguments(
    change: ConfigChange, updates: Mapping[Parameter, Update | None], found: FoundCall | None = None
) -> None:
    """In the call `found`, or that at `config.used`. Skips empty updates, and adds missing arguments."""
    wanted = {parameter: update for parameter, update in updates.items() if update}
    if not wanted:
        return

    def keywords(parameters: list[Parameter], quote: str) -> list[Code]:
        return [literal_of(wanted[each], quote).inside(f"{each.keyword}=") for each in parameters]

    function = next(iter(wanted)).function
    with or_paste(lambda: Code.join(", ", keywords(list(wanted), '"'))):
        file, call = found or users_call(change, change.config.used, function)
        given = {each: argument(call, each.position, each.keyword) for each in wanted}
        missing = [parameter for parameter, value in given.items() if value is None]
        if missing and unpacks(call):
            raise NotEditableError(f"the arguments of {function} are unpacked")
    for parameter, value in given.items():
        if value:
            update_value(change, file, value, wanted[parameter])
    if missing:
        file.add_last(call, *(change.builder.use(file, x, call) for x in keywords(missing, file.quote)))


def users_call(change: ConfigChange, location: Location | None, function: str) -> FoundCall:
    """The call of `function` at a location, also under an alias."""
    found = change.builder.call(location, [function])
    if found and is_call_of(found[0].source, found[1], function):
        return found
    raise NotEditableError(f"a library calls {function}, so there is no line of yours to edit")


def set_entries(file: EditableFile, table: ast.Dict, entries: Mapping[str, str]) -> None:
    """In a dict that is written out, and not empty."""
    written, new = written_entries(table), []
    for name, text in entries.items():
        if name in written:
            file.replace(file.source.span(written[name]), text)
        else:
            new.append(f"{string_literal(name, file.quote)}: {text}")
    if new and table.keys[0] and all(table.keys):
        file.add_items(table.keys[0], new)
    elif new:  # What is unpacked may hold the same name, and the last one counts.
        file.add_last(table, *new)


def written_entries(table: ast.Dict) -> dict[object, ast.expr]:
    pairs = zip(table.keys, table.values, strict=True)
    return {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}


def is_in_reach(file: EditableFile, value: ast.expr, use: ast.expr) -> bool:
    """Whether a variable that is assigned `value` can be the one that is meant at `use`."""
    scope = scope_of(file.source, value)
    return isinstance(scope, ast.Module) or scope in file.source.ancestors(use)


def own_value(change: ConfigChange, file: EditableFile, given: ast.expr) -> ast.expr:
    """Where the config `given` is made, if a change there reaches no other call. Else `given` itself."""
    source, made = file.source, resolved(file.source, given)
    if made is given or not isinstance(made, ast.Call | ast.Dict) or _is_a_parameter(source, given):
        return given
    reads = (
        x for x in source.nodes if isinstance(x, ast.Name) and x.id == ast.unparse(given) and x is not given
    )
    takers = (source.parent(each) for each in reads if isinstance(each.ctx, ast.Load))
    is_alone = all(
        isinstance(each, ast.FormattedValue | ast.Attribute)
        or (isinstance(each, ast.Call) and callee(each) == "print")
        for each in takers
    )
    return (
        made if is_alone and is_in_reach(file, made, given) and not change.is_exported(file, made) else given
    )


def _is_a_parameter(source: Source, given: ast.expr) -> bool:
    functions = (each for each in source.ancestors(given) if isinstance(each, ast.FunctionDef | ast.Lambda))
    parameters = {node.arg for each in functions for node in ast.walk(each.args) if isinstance(node, ast.arg)}
    return inline(source, given) in parameters


def update_value(change: ConfigChange, file: EditableFile, given: ast.expr, update: Update) -> None:
    """Changes `given`, or the list or dict that it names."""
    builder, source, value = change.builder, file.source, resolved(file.source, given)
    if (
        _is_a_parameter(source, given)
        or not is_in_reach(file, value, given)
        or change.is_exported(file, value)
    ):
        value = given
    match value, update:
        case (_, Code(text)) if text == inline(source, given):
            pass
        case (ast.Constant(None), _) | (_, Code()):
            builder.wrap(file, given, literal_of(update, file.quote))
        case (ast.List([]) | ast.Dict([]), _):
            builder.wrap(file, value, literal_of(update, file.quote))
        case (ast.List([first, *_] as items), list(names)):
            present = {each.value for each in items if isinstance(each, ast.Constant)}
            if new := [string_literal(name, file.quote) for name in names if name not in present]:
                file.add_items(first, new)
        case (ast.Dict() as table, dict(entries)):
            written = {name: inline(source, each) for name, each in written_entries(table).items()}
            changed = {name: code for name, code in entries.items() if code.text != written.get(name)}
            set_entries(file, table, {name: builder.use(file, code, table) for name, code in changed.items()})
        case (ast.Constant(str(only)), list(names)):  # Unpacking a string would give its letters.
            if new := [string_literal(name, file.quote) for name in names if name != only]:
                file.surround(given, "[", f", {', '.join(new)}]")
        case _:
            is_loose = isinstance(given, ast.IfExp | ast.BoolOp | ast.NamedExpr)
            rest = ORIGINAL.inside("(", ")") if is_loose else ORIGINAL
            builder.wrap(file, given, literal_of(update, file.quote, rest))


def literal_of(update: Update, quote: str = '"', *unpacked: Code) -> Code:
    if isinstance(update, list):
        names = (Code(string_literal(name, quote)) for name in update)
        return Code.join(", ", [*(each.inside("*") for each in unpacked), *names]).inside("[", "]")
    if isinstance(update, dict):
        entries = (code.inside(f"{string_literal(name, quote)}: ") for name, code in update.items())
        return Code.join(", ", [*(each.inside("**") for each in unpacked), *entries]).inside("{", "}")
    return update
