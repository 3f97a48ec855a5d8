"""Inserts and moves whole statements, and refuses where that could change more than their order."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from qdqlint.fixes.builder import EditBuilder, NotEditableError, or_paste
from qdqlint.fixes.code import Code
from qdqlint.fixes.syntax import argument, model_name, own_statement, scope_of
from qdqlint.report import Location
from qdqlint.rules.fix_types import InsertCall, MoveCall
from qdqlint.source.edits import Editor, FileEdit, Import, TextEdit
from qdqlint.source.layout import block_of, inline, line_of_statement, statement_before
from qdqlint.source.ranges import call_at
from qdqlint.source.text import Position, Source, Span

_ARGUMENT = "$argument"


def insert_call(fix: InsertCall, builder: EditBuilder) -> list[FileEdit]:
    def code(name: str) -> Code:
        return Code(
            fix.code.replace(_ARGUMENT, name), tuple(Import(*each.split(":")) for each in fix.imports)
        )

    name, parameter = "", fix.argument
    with or_paste(lambda: code(parameter.keyword if parameter else "")):
        editor, node = _find(builder, fix.location, parameter.function if parameter else "")
        source, statement = editor.source, _statement(editor, node)
        if any(isinstance(each, ast.IfExp | ast.BoolOp) for each in source.ancestors(node)):
            raise NotEditableError(f"the call on line {node.lineno} is made only under a condition")
        if fix.after and isinstance(statement, ast.Return):
            raise NotEditableError(f"nothing runs after the `return` on line {statement.lineno}")
        if parameter:
            given = (
                argument(node, parameter.position, parameter.keyword) if isinstance(node, ast.Call) else None
            )
            if not (named := model_name(given)):
                raise NotEditableError(f"what is passed to {parameter.function} has no name there")
            name = inline(source, named)
    block, new = block_of(source, statement), ast.parse(code(name).text).body
    at = block.index(statement)
    beside = block[at + 1 :][: len(new)] if fix.after else block[:at][-len(new) :]
    if list(map(ast.dump, beside)) != list(map(ast.dump, new)):  # Else the fix was applied since the run.
        builder.insert(editor, statement, code(name), fix.after)
    return builder.finish()


def move_call(fix: MoveCall, builder: EditBuilder) -> list[FileEdit]:
    """The statement stays in its block, so it passes all of a `with` or a loop that holds the target."""
    (editor, node), (target_editor, target) = _find(builder, fix.location), _find(builder, fix.target)
    source, statement = editor.source, _statement(editor, node)
    block, around = block_of(source, statement), [target, *target_editor.source.ancestors(target)]
    anchor = next((each for each in block if each in around), None)
    if not anchor or scope_of(source, target) is not scope_of(source, statement):
        raise NotEditableError(f"line {statement.lineno} would have to leave its block, function or file")
    at, to = block.index(statement), block.index(anchor)
    crossed = block[at + 1 : to + 1] if fix.after else block[to:at]
    if not crossed:
        return []
    if not editor.stands_alone(anchor):
        raise NotEditableError(f"line {anchor.lineno} holds more than one statement")
    _check_independent(
        source, statement, crossed, next(each for each in around if isinstance(each, ast.stmt))
    )

    # The text is moved as it is, so that its strings and its layout cannot change.
    start, end = _start_with_comments(source, statement), _line_end(source, statement.end_lineno or 0)
    text, newline = source.between(start, end), source.newline(start.line)
    if fix.after:
        there = _line_end(source, anchor.end_lineno or 0)
        removal = TextEdit(Span(start, Position(end.line + 1, 0)), "")
        edits = removal, TextEdit(Span(there, there), newline + text)
    else:
        there = _start_with_comments(source, anchor)
        removal = TextEdit(Span(_line_end(source, start.line - 1), end), "")
        edits = TextEdit(Span(there, there), text + newline), removal
    return [FileEdit(editor.path, source.text, edits)]


def _find(builder: EditBuilder, location: Location, function: str = "") -> tuple[Editor, ast.expr | ast.stmt]:
    """The call at a location, or else the statement that starts on its line."""
    if moved := builder.moved(location):
        editor = builder.editor(moved.path)
        statements = (each for each in editor.source.nodes_on(moved.line) if isinstance(each, ast.stmt))
        if node := call_at(editor.source, moved, [function]) or next(statements, None):
            return editor, node
    raise NotEditableError(f"the statement of line {location.line} is no longer there")


def _statement(editor: Editor, node: ast.expr | ast.stmt) -> ast.stmt:
    statement = own_statement(editor, node)
    if not statement or editor.source.line(statement.lineno - 1).endswith("\\"):
        raise NotEditableError(f"line {node.lineno} is not a simple statement of its own")
    return statement


def _check_independent(
    source: Source, moved: ast.stmt, crossed: Sequence[ast.stmt], target: ast.stmt
) -> None:
    """By names alone. What the calls do to the objects behind the names is for a trial to show."""
    scope = scope_of(source, moved)
    for node in (node for statement in (moved, *crossed) for node in ast.walk(statement)):
        if isinstance(node, ast.Return | ast.Break | ast.Continue) and scope_of(source, node) is scope:
            raise NotEditableError(f"line {node.lineno} may leave the block, so the order decides what runs")
    reads, writes = _names(moved)
    for other in crossed:
        other_reads, other_writes = _names(other)
        if target in ast.walk(other):  # In `model = prepare(model)`, the name is a model on both sides.
            other_writes -= set.intersection(*_names(target)) - writes
        if shared := reads & other_writes or writes & (other_reads | other_writes):
            raise NotEditableError(f"lines {moved.lineno} and {other.lineno} both depend on `{min(shared)}`")


def _names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The variables, attributes and items that it reads, and those that it assigns."""
    reads: set[str] = set()
    writes: set[str] = set()
    for node in ast.walk(statement):
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript():
                (reads if isinstance(node.ctx, ast.Load) else writes).add(ast.unparse(node))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                writes.add(name)
            case ast.alias(name, alias):
                writes.add(alias or name.partition(".")[0])
    return reads, writes


def _start_with_comments(source: Source, statement: ast.stmt) -> Position:
    """A file's first two lines may name its interpreter and its encoding, and belong to no statement."""
    line, earlier = line_of_statement(source, statement), statement_before(source, statement)
    highest = max(3, (earlier.end_lineno or 0) + 1 if earlier else 0)
    while line > highest and source.line(line - 1).lstrip().startswith("#"):
        line -= 1
    return Position(line, 0)


def _line_end(source: Source, line: int) -> Position:
    return Position(line, len(source.line(line)))
