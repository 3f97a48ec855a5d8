"""Inserts and moves whole statements, and refuses where that could change more than their order."""

from __future__ import annotations

import ast

from qdqlint.fixes.builder import EditBuilder, NotEditableError, or_paste
from qdqlint.fixes.code import Code
from qdqlint.fixes.syntax import argument, is_call_of, model_name, own_statement, scope_of
from qdqlint.report import Location
from qdqlint.rules.fix_types import InsertCall, MoveCall, Parameter
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import block_of, inline, stands_alone
from qdqlint.source.ranges import call_at
from qdqlint.source.text import Source, bound_names


def insert_call(fix: InsertCall, builder: EditBuilder) -> None:
    """In its code, `$result` stands for the model that the call returns, or changes in place."""

    def code(given: str, result: str) -> Code:
        imports = tuple(Import(*each.split(":")) for each in fix.imports)
        return Code(fix.code.replace("$argument", given).replace("$result", result), imports)

    parameter = fix.argument
    with or_paste(lambda: code(parameter.keyword if parameter else "", "model")):
        file, node = _find(builder, fix.location, parameter.function if parameter else "")
        source, statement = file.source, _statement(file.source, node)
        if any(isinstance(each, ast.IfExp | ast.BoolOp) for each in source.ancestors(node)):
            raise NotEditableError(f"the call on line {node.lineno} is made only under a condition")
        if fix.after and isinstance(statement, ast.Return):
            raise NotEditableError(f"nothing runs after the `return` on line {statement.lineno}")
        given = _argument_name(source, node, parameter) if parameter and "$argument" in fix.code else ""
        result = _result_name(source, node, statement, parameter) if "$result" in fix.code else ""
        added = code(given, result)
    block, new = block_of(source, statement), ast.parse(added.text).body
    at = block.index(statement)
    beside = block[at + 1 :][: len(new)] if fix.after else block[:at][-len(new) :]
    if list(map(ast.dump, beside)) != list(map(ast.dump, new)):  # Else the fix was applied since the run.
        builder.insert(file, statement, added, fix.after)


def _argument_name(source: Source, call: ast.AST, parameter: Parameter) -> str:
    if not (isinstance(call, ast.Call) and is_call_of(source, call, parameter.function)):
        raise NotEditableError(f"a library calls {parameter.function}, so there is no line of yours to edit")
    if not (name := model_name(argument(call, parameter.position, parameter.keyword))):
        raise NotEditableError(f"what is passed to {parameter.function} has no name there")
    return inline(source, name)


def _result_name(source: Source, call: ast.AST, statement: ast.stmt, parameter: Parameter | None) -> str:
    if parameter and not (isinstance(call, ast.Call) and is_call_of(source, call, parameter.function)):
        raise NotEditableError(f"a library calls {parameter.function}, so there is no line of yours to edit")
    match statement:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if value is call:
            if name := model_name(target):
                return inline(source, name)
        case ast.Expr(ast.Call() as value) if value is call:
            if name := model_name(argument(value, 0, "model")):
                return inline(source, name)
    raise NotEditableError(f"the model that line {statement.lineno} makes has no name there")


def move_call(fix: MoveCall, builder: EditBuilder) -> None:
    """The statement stays in its block, so it passes all of a `with` or a loop that holds the target."""
    (file, node), (_, target) = _find(builder, fix.location), _find(builder, fix.target)
    source, statement = file.source, _statement(file.source, node)
    around = [each for each in (target, *source.ancestors(target)) if isinstance(each, ast.stmt)]
    block = block_of(source, statement)
    neighbour = next((each for each in around if each in block), None)
    if not neighbour or scope_of(source, target) is not scope_of(source, statement):
        raise NotEditableError(f"line {statement.lineno} would have to leave its block, function or file")
    at, to = block.index(statement), block.index(neighbour)
    if crossed := block[at + 1 : to + 1] if fix.after else block[to:at]:
        if not stands_alone(source, neighbour):
            raise NotEditableError(f"line {neighbour.lineno} holds more than one statement")
        _check_independent(source, statement, crossed, around[0])
        file.move(statement, neighbour, fix.after)


def _find(builder: EditBuilder, at: Location, function: str = "") -> tuple[EditableFile, ast.expr | ast.stmt]:
    """The call at a location, or else the statement that starts on its line."""
    if moved := builder.moved(at):
        file = builder.file(moved.path)
        statements = (each for each in file.source.nodes_on(moved.line) if isinstance(each, ast.stmt))
        if node := call_at(file.source, moved, [function]) or next(statements, None):
            return file, node
    raise NotEditableError(f"the statement of line {at.line} is no longer there")


def _statement(source: Source, node: ast.expr | ast.stmt) -> ast.stmt:
    if not (statement := own_statement(source, node)):
        raise NotEditableError(f"line {node.lineno} is not a simple statement of its own")
    return statement


def _check_independent(source: Source, moved: ast.stmt, crossed: list[ast.stmt], target: ast.stmt) -> None:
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
    nodes = list(ast.walk(statement))
    places = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)]
    reads = {ast.unparse(each) for each in places if isinstance(each.ctx, ast.Load)}
    writes = {ast.unparse(each) for each in places if not isinstance(each.ctx, ast.Load)}
    return reads, writes.union(*map(bound_names, nodes))
