"""Finds the statements that a repair's lines go beside, and a name for the model there."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

from qdqlint.fixes.builder import EditBuilder, FoundCall, NotEditableError
from qdqlint.fixes.repairing.imports import RepairImports
from qdqlint.fixes.syntax import (
    SAME_MODEL,
    argument,
    is_call_of,
    loops_around,
    model_name,
    own_statement,
    resolved,
    scope_of,
)
from qdqlint.report import Location
from qdqlint.source.layout import block_of, inline
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

PREPARES = ("prepare_pt2e", "prepare_fx", "prepare")
CONVERTS = ("convert_pt2e", "convert_fx", "convert_to_reference_fx", "convert")
_LISTS = (ast.List, ast.Tuple)


@dataclass(frozen=True)
class Place:
    """Ahead of a statement, or after it, where `model` names the model."""

    statement: ast.stmt
    model: str
    is_after: bool = False


def users_call(builder: EditBuilder, location: Location | None, functions: Collection[str]) -> FoundCall:
    found = builder.call(location, functions)
    if found and any(is_call_of(found[0].source, found[1], each) for each in functions):
        return found
    raise NotEditableError("a library quantizes the model, so there is no line of yours to edit")


def statement_of(source: Source, call: ast.expr) -> ast.stmt:
    if not (statement := own_statement(source, call)):
        raise NotEditableError(f"line {call.lineno} is not a simple statement of its own")
    if any(isinstance(each, ast.IfExp | ast.BoolOp) for each in source.ancestors(call)):
        raise NotEditableError(f"the call on line {call.lineno} is made only under a condition")
    return statement


def after_prepare(names: RepairImports, call: ast.Call) -> Place:
    source = names.file.source
    statement, whole = statement_of(source, call), _with_same_model_calls(source, call)
    name = None
    match statement:
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value) if value is whole:
            name = model_name(target)
        case ast.Expr(value) if value is whole:
            name = model_name(argument(call, 0, "model"))
    return Place(statement, inline(source, name), is_after=True) if name else _named(names, whole, "prepared")


def before_convert(names: RepairImports, call: ast.Call) -> Place:
    source = names.file.source
    statement = statement_of(source, call)
    if not (given := argument(call, 0, "model", "graph_module", "module")):
        raise NotEditableError(f"the arguments of {callee(call)} are unpacked")
    if not (name := model_name(given)):
        return _named(names, given, "calibrated")
    _check_is_first(source, given)
    return Place(statement, inline(source, name))


def _with_same_model_calls(source: Source, call: ast.expr) -> ast.expr:
    match list(source.ancestors(call))[:2]:
        case ast.Attribute(attr=method), ast.Call() as outer if method in SAME_MODEL:
            return _with_same_model_calls(source, outer)
    return call


def _named(names: RepairImports, model: ast.expr, wanted: str) -> Place:
    """Moves the expression into a statement of its own."""
    file, name = names.file, names.fresh(wanted)
    statement = statement_of(file.source, model)
    _check_is_first(file.source, model)
    file.add_before(statement, f"{name} = {file.extract(model, name)}")
    return Place(statement, name)


def _check_is_first(source: Source, node: ast.expr) -> None:
    """What goes above the statement would overtake an earlier call in it, which may be the calibration."""
    calls = (each for each in ast.walk(statement_of(source, node)) if isinstance(each, ast.Call))
    if any(source.span(each).end <= source.span(node).start for each in calls):
        raise NotEditableError(f"line {node.lineno} makes another call first")


def always_precedes(source: Source, first: ast.stmt, second: ast.stmt) -> bool:
    """Whether a variable that is assigned beside `first` has its value at `second`."""
    own = first
    while isinstance(parent := source.parent(own), ast.With | ast.AsyncWith) and not _holds(parent, second):
        own = parent
    block = block_of(source, own)
    rest = block[block.index(own) :]
    return scope_of(source, first) is scope_of(source, second) and any(_holds(x, second) for x in rest)


def _holds(outer: ast.AST, inner: ast.AST) -> bool:
    return inner in ast.walk(outer)


def around_quantize(source: Source, call: ast.Call, prefix: str) -> Place:
    """The call is given the module `prefix`. The place lies outside the loops over one model's parts."""
    statement = statement_of(source, call)
    loops = loops_around(source, statement)
    model = _whole_of(source, argument(call, 0, "model"), len(prefix.split(".")) if prefix else 0, loops)
    is_copied = any(callee(x) == "deepcopy" for x in ast.walk(model or call) if isinstance(x, ast.Call))
    if is_copied or not (name := model_name(model)):
        raise NotEditableError(f"the whole model has no name on line {call.lineno}")
    if isinstance(statement, ast.Return):
        raise NotEditableError(f"nothing runs after the `return` on line {statement.lineno}")
    read = _names(name, ast.Load)
    around = takewhile(lambda loop: read.isdisjoint(_names(loop, ast.Store)), loops)
    return Place([statement, *around][-1], inline(source, name))


def _whole_of(
    source: Source, part: ast.expr | None, depth: int, loops: Sequence[ast.stmt]
) -> ast.expr | None:
    """The module that lies `depth` levels above `part`."""
    seen = set()
    while depth and part and part not in seen:
        seen.add(part)
        if isinstance(part, ast.Attribute | ast.Subscript):
            is_slice = isinstance(part, ast.Subscript) and isinstance(part.slice, ast.Slice)
            part, depth = part.value, depth - (not is_slice)
        elif items := _looped_over(source, part, loops):
            part, depth = (items.elts[0], depth) if isinstance(items, _LISTS) else (items, depth - 1)
        else:
            part = resolved(source, part)
    return None if depth else part


def _looped_over(source: Source, item: ast.expr, loops: Sequence[ast.stmt]) -> ast.expr | None:
    """The module whose children the variable `item` holds in turn, or the list that names its values."""
    for loop in loops:
        if isinstance(loop, ast.For) and getattr(item, "id", None) in _names(loop.target, ast.Store):
            return _container(source, loop.iter)
    return None


def _container(source: Source, items: ast.expr) -> ast.expr | None:
    match resolved(source, items):
        case ast.Call(ast.Name("enumerate" | "tqdm"), [inner, *_]) if inner is not items:
            return _container(source, inner)
        case ast.Call(ast.Attribute(module, "children" | "named_children" | "values" | "items")):
            return module
        case ast.List() | ast.Tuple() as written:
            return written if written.elts else None
    return items


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }
