"""Finds where a config object is complete, which is where more rules can go."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from qdqlint.fixes.workspace import NotEditableError, Workspace
from qdqlint.report import ConfigSource, Conversion
from qdqlint.source.edits import Editor
from qdqlint.source.layout import binds_tightly, inline
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

_BLOCKS = (ast.For, ast.While, ast.If, ast.With, ast.Try)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


@dataclass(frozen=True)
class Place:
    editor: Editor
    expression: ast.expr
    """Its value is the config."""
    start: ast.AST
    """Where the building of the config begins."""
    variable: str | None = None
    statement: ast.stmt | None = None
    """After it, `variable` holds the whole config, and may be given another."""
    is_shared: bool = False
    """Whether other conversions use the same object, which must therefore not be changed."""

    def rule_calls(self, method: str) -> Iterator[ast.Call]:
        """The calls of `method` on this config that the file holds."""
        source = self.editor.source
        inside = set(ast.walk(self.expression))
        for call in source.calls_by_end.values():
            if callee(call) == method and scope_of(source, call) is scope_of(source, self.expression):  # noqa: SIM102
                if call in inside or self.is_variable(receiver(call)):
                    yield call

    def is_variable(self, node: ast.expr) -> bool:
        return self.variable is not None and ast.unparse(node) == ast.unparse(ast.parse(self.variable))

    def add_call(self, call: str) -> None:
        """Calls one more method on the config."""
        if self.statement:
            self.editor.add_after(self.statement, f"{self.variable}.{call}")
        elif binds_tightly(self.expression):
            self.editor.surround(self.expression, "", f".{call}")
        else:
            self.editor.surround(self.expression, "(", f").{call}")


def scope_of(source: Source, node: ast.AST) -> ast.AST:
    return next(each for each in source.ancestors(node) if isinstance(each, _SCOPES))


def receiver(call: ast.expr) -> ast.expr:
    """`a.b` for `a.b.set_c().set_d()`."""
    while (
        isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and call.func.attr.startswith("set_")
    ):
        call = call.func.value
    return call


def argument(call: ast.Call, position: int, *names: str) -> ast.expr | None:
    if position < len(call.args) and not any(
        isinstance(each, ast.Starred) for each in call.args[: position + 1]
    ):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg in names), None)


def locate(run: Conversion, runs: Sequence[Conversion], workspace: Workspace, parameter: str) -> Place:
    """`parameter` is the name of the second argument of the call that takes the config."""
    config = run.config
    if not config or not config.built:
        raise NotEditableError("the config is not built in your own code")
    others = (other.config for other in runs if other.config and other.config.built == config.built)
    is_shared = any(other.used != config.used for other in others)
    handed_over = _at_the_call(config, workspace, parameter, is_shared)
    place = None if is_shared and handed_over else _where_it_is_built(config, workspace)
    if place := place or handed_over:
        return place
    raise NotEditableError("a library builds and uses the config, so there is no line of yours to edit")


def _at_the_call(config: ConfigSource, workspace: Workspace, parameter: str, is_shared: bool) -> Place | None:
    found = workspace.call(config.used, ("prepare_pt2e", "prepare_qat_pt2e", "prepare_fx", "prepare_qat_fx"))
    given = argument(found[1], 1, parameter) if found and config.used != config.built else None
    return Place(found[0], given, given, is_shared=is_shared) if found and given else None


def _where_it_is_built(config: ConfigSource, workspace: Workspace) -> Place | None:
    found = (
        workspace.call(config.completed) if config.completed != config.used or not _is_exact(config) else None
    )
    if not found:
        return None
    editor, call = found
    source = editor.source
    built, used = (workspace.call(location) for location in (config.built, config.used))
    start = built[1] if built and built[0] is editor else call
    expression = _whole_chain(source, call)
    match statement := source.parent(expression):
        case ast.Assign([ast.Name() | ast.Attribute() as target]) | ast.AnnAssign(target):
            holder: ast.expr = target
        case ast.Expr() if isinstance(receiver(expression), ast.Name | ast.Attribute):
            holder = receiver(expression)
            if scope_of(source, start) is not scope_of(source, call) and not _is_assigned_in_scope(
                source, holder
            ):
                return None  # A parameter: giving it another value would not reach the caller.
        case ast.Return() | ast.Call() | ast.keyword() | ast.List():
            return Place(editor, expression, start)
        case _:
            return None
    assert isinstance(statement, ast.stmt)
    while isinstance(block := source.parent(statement), _BLOCKS) and start not in ast.walk(block):
        if used and used[1] in ast.walk(block):
            return None  # The next round of a loop would find the config changed.
        statement = block
    if not editor.stands_alone(statement):
        return None
    return Place(editor, expression, start, inline(source, holder), statement)


def _is_exact(config: ConfigSource) -> bool:
    return bool(config.used and config.used.call_end)


def _whole_chain(source: Source, call: ast.expr) -> ast.expr:
    while isinstance(method := source.parent(call), ast.Attribute) and method.attr.startswith("set_"):
        if not isinstance(outer := source.parent(method), ast.Call):
            break
        call = outer
    return call


def _is_assigned_in_scope(source: Source, holder: ast.expr) -> bool:
    if not isinstance(holder, ast.Name):
        return True
    names = (node for node in ast.walk(scope_of(source, holder)) if isinstance(node, ast.Name))
    return any(name.id == holder.id and isinstance(name.ctx, ast.Store) for name in names)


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


def is_valid_at(place: Place, editor: Editor, expression: ast.expr) -> bool:
    """Whether `expression`, from `editor`'s file, means the same where the place's rules go."""
    names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
    if editor is not place.editor:
        return not names
    same_scope = scope_of(editor.source, expression) is scope_of(editor.source, place.expression)
    return same_scope or all(editor.binding(name) for name in names)
