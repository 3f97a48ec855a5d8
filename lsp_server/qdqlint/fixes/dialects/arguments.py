"""Edits a config that is a plain argument of a call: a list of names, a dict by name, or one value."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from qdqlint.fixes.builder import NotEditableError, or_paste
from qdqlint.fixes.code import ORIGINAL, Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument, resolved, scope_of, unpacks
from qdqlint.report import Location
from qdqlint.rules.fix_types import Parameter
from qdqlint.source.edits import Editor, string_literal
from qdqlint.source.layout import binds_tightly
from qdqlint.source.ranges import callee

Update = list[str] | dict[str, Code] | Code
"""Names to add to a list, entries to set in a dict, or a new value."""


def update_arguments(change: ConfigChange, updates: Mapping[Parameter, Update | None]) -> None:
    """In the call at `config.used`. Empty updates are skipped, and an argument that is missing is added."""
    wanted = {parameter: update for parameter, update in updates.items() if update}
    if not wanted:
        return

    def keywords(parameters: list[Parameter], quote: str) -> Code:
        return Code.join(
            ", ", (literal_of(wanted[each], quote).inside(f"{each.keyword}=") for each in parameters)
        )

    function = next(iter(wanted)).function
    with or_paste(lambda: keywords(list(wanted), '"')):
        editor, call = users_call(change, change.config.used, function)
        given = {each: argument(call, each.position, each.keyword) for each in wanted}
        missing = [parameter for parameter, value in given.items() if value is None]
        if missing and unpacks(call):
            raise NotEditableError(f"the arguments of {function} are unpacked")
    for parameter, value in given.items():
        if value:
            _update(change, editor, value, wanted[parameter])
    if missing:
        editor.add_argument(call, change.builder.use(editor, keywords(missing, editor.quote), call))


def users_call(change: ConfigChange, location: Location | None, function: str) -> tuple[Editor, ast.Call]:
    """The call of `function` at a location, also under an alias."""
    if found := change.builder.call(location, [function]):
        imports = (node for node in found[0].source.nodes if isinstance(node, ast.ImportFrom))
        aliases = {alias.asname for node in imports for alias in node.names if alias.name == function}
        if callee(found[1]) in {function, *aliases}:
            return found
    raise NotEditableError(f"a library calls {function}, so there is no line of yours to edit")


def set_entries(editor: Editor, table: ast.Dict, entries: Mapping[str, str]) -> None:
    """In a dict that is written out, and not empty."""
    written, new = written_entries(table), []
    for name, text in entries.items():
        if name in written:
            editor.replace(editor.source.span(written[name]), text)
        else:
            new.append(f"{string_literal(name, editor.quote)}: {text}")
    if new and table.keys[0] and all(table.keys):
        editor.add_items(table.keys[0], new)
    elif new:  # What is unpacked may hold the same name, and the last one counts.
        editor.add_last(table, new)


def written_entries(table: ast.Dict) -> dict[object, ast.expr]:
    pairs = zip(table.keys, table.values, strict=True)
    return {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}


def is_in_reach(editor: Editor, value: ast.expr, use: ast.expr) -> bool:
    """Whether a variable that is assigned `value` can be the one that is meant at `use`."""
    scope = scope_of(editor.source, value)
    return isinstance(scope, ast.Module) or scope in editor.source.ancestors(use)


def _update(change: ConfigChange, editor: Editor, given: ast.expr, update: Update) -> None:
    builder, value = change.builder, resolved(editor.source, given)
    value = value if is_in_reach(editor, value, given) else given
    match value, update:
        case (ast.List([]) | ast.Dict([]), list() | dict()):
            builder.wrap(editor, value, literal_of(update, editor.quote))
        case (ast.Constant(None), _) | (_, Code()):
            builder.wrap(editor, given, literal_of(update, editor.quote))
        case (ast.List([first, *_] as items), list(names)):
            present = {each.value for each in items if isinstance(each, ast.Constant)}
            if new := [string_literal(name, editor.quote) for name in names if name not in present]:
                editor.add_items(first, new)
        case (ast.Dict() as table, dict(entries)):
            set_entries(
                editor, table, {name: builder.use(editor, code, table) for name, code in entries.items()}
            )
        case _:
            rest = ORIGINAL if binds_tightly(given) else ORIGINAL.inside("(", ")")
            builder.wrap(editor, given, literal_of(update, editor.quote, rest))


def literal_of(update: Update, quote: str = '"', *unpacked: Code) -> Code:
    if isinstance(update, list):
        names = (Code(string_literal(name, quote)) for name in update)
        return Code.join(", ", [*(each.inside("*") for each in unpacked), *names]).inside("[", "]")
    if isinstance(update, dict):
        entries = (code.inside(f"{string_literal(name, quote)}: ") for name, code in update.items())
        return Code.join(", ", [*(each.inside("**") for each in unpacked), *entries]).inside("{", "}")
    return update
