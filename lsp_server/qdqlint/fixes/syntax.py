"""Questions about the user's syntax tree that the writers of fixes share."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import lru_cache
from itertools import count, takewhile
from typing import cast

from qdqlint.source.layout import stands_alone
from qdqlint.source.ranges import callee, unaliased_callee
from qdqlint.source.text import Source

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return)
SAME_MODEL = ("eval", "train", "cpu", "to")


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    known = list(takewhile(lambda each: not isinstance(each, ast.Starred), call.args))
    if position is not None and position < len(known):
        return known[position]
    return next((each.value for each in call.keywords if each.arg in keywords), None)


def is_call_of(source: Source, call: ast.Call, function: str) -> bool:
    """Also under an alias."""
    return function in (callee(call), unaliased_callee(source, call))


def scope_of(source: Source, node: ast.AST) -> ast.AST:
    return next(each for each in source.ancestors(node) if isinstance(each, _SCOPES))


def loops_around(source: Source, node: ast.AST) -> list[ast.stmt]:
    """Those of its own function or class, innermost first."""
    inside = takewhile(lambda each: not isinstance(each, (*_SCOPES, ast.ClassDef)), source.ancestors(node))
    return [each for each in inside if isinstance(each, ast.For | ast.While)]


def top_level_statement(source: Source, node: ast.AST) -> ast.stmt:
    return cast(ast.stmt, [node, *source.ancestors(node)][-2])


def own_statement(source: Source, node: ast.AST) -> ast.stmt | None:
    """The simple statement that runs `node` once, if nothing but a comment shares its lines."""
    around = [node, *source.ancestors(node)]
    statement = next(each for each in around if isinstance(each, ast.stmt))
    is_repeated = any(isinstance(each, _INNER_SCOPES) for each in around)
    is_simple = isinstance(statement, _SIMPLE_STATEMENTS) and not is_repeated
    return statement if is_simple and stands_alone(source, statement) else None


def unused_name(source: Source, wanted: str, taken: Iterable[str] = (), within: ast.AST | None = None) -> str:
    """`wanted`, with a number if the file, or its part `within`, has that name already."""
    nodes = list(ast.walk(within)) if within else source.nodes
    parameters = (x.arg for each in nodes if isinstance(each, ast.FunctionDef) for x in each.args.args)
    used = {each.id for each in nodes if isinstance(each, ast.Name)}
    used.update(taken, parameters, source.top_level_names)
    return next(name for n in count(1) if (name := wanted + f"_{n}" * (n > 1)) not in used)


def model_name(model: ast.expr | None) -> ast.expr | None:
    """`model` for `copy.deepcopy(model).eval()`. None for a model that cannot be named a second time."""
    match model:
        case ast.Name() | ast.Attribute() | ast.Subscript():
            return None if any(isinstance(each, ast.Call) for each in ast.walk(model)) else model
        case ast.Call(ast.Attribute(receiver, method)) if method in SAME_MODEL:
            return model_name(receiver)
        case ast.Call(args=[original]) if callee(model) == "deepcopy":
            return model_name(original)
    return None


@lru_cache(maxsize=16)
def resolved(source: Source, expression: ast.expr) -> ast.expr:
    """What a name stands for, if the file assigns it just once."""
    if not isinstance(expression, ast.Name):
        return expression
    names = (node for node in source.nodes if isinstance(node, ast.Name) and node.id == expression.id)
    stores = [source.parent(name) for name in names if isinstance(name.ctx, ast.Store)]
    match stores:
        case [ast.Assign([ast.Name()], value) | ast.AnnAssign(_, _, ast.expr() as value)]:
            return value
    return expression
