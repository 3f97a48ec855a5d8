"""Finds where a config object is complete, which is where more overrides can go."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.code import ORIGINAL, Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument, scope_of
from qdqlint.report import ConfigSource
from qdqlint.source.edits import Editor
from qdqlint.source.layout import binds_tightly, inline
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

_BLOCKS = (ast.For, ast.While, ast.If, ast.With, ast.Try)
_PREPARES = ("prepare_pt2e", "prepare_qat_pt2e", "prepare_fx", "prepare_qat_fx")


@dataclass(frozen=True)
class InsertionPoint:
    """Where a dialect adds overrides to a config that is built by `set_...` methods."""

    builder: EditBuilder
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

    def use(self, code: Code) -> str:
        return self.builder.use(self.editor, code, self.start)

    def wrap(self, code: Code) -> None:
        self.builder.wrap(self.editor, self.expression, code, self.start)

    def add_call(self, call: Code) -> None:
        """Calls one more method on the config."""
        text = self.use(call)
        if self.statement:
            self.builder.insert(self.editor, self.statement, Code(f"{self.variable}.{text}"), after=True)
        else:
            self.wrap(self.as_receiver(ORIGINAL).inside("", f".{text}"))

    def as_receiver(self, config: Code) -> Code:
        return config if binds_tightly(self.expression) else config.inside("(", ")")

    def calls_of(self, method: str) -> Iterator[ast.Call]:
        """The calls of `method` on this config that the file holds."""
        source = self.editor.source
        inside = set(ast.walk(self.expression))
        for call in source.calls_by_end.values():
            if callee(call) == method and scope_of(source, call) is scope_of(source, self.expression):  # noqa: SIM102
                if call in inside or self.is_variable(receiver(call)):
                    yield call

    def is_variable(self, node: ast.expr) -> bool:
        return self.variable is not None and ast.unparse(node) == ast.unparse(ast.parse(self.variable))

    def can_copy(self, editor: Editor, expression: ast.expr) -> bool:
        """Whether `expression`, from `editor`'s file, means the same here."""
        names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
        if editor is not self.editor:
            return not names
        same_scope = scope_of(editor.source, expression) is scope_of(editor.source, self.expression)
        return same_scope or all(editor.binding(name) for name in names)


def receiver(call: ast.expr) -> ast.expr:
    """`a.b` for `a.b.set_c().set_d()`."""
    while (
        isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and call.func.attr.startswith("set_")
    ):
        call = call.func.value
    return call


def locate(change: ConfigChange, parameter: str) -> InsertionPoint:
    """`parameter` is the name of the second argument of the call that takes the config."""
    config, builder = change.config, change.builder
    if not config.built:
        raise NotEditableError("the config is not built in your own code")
    others = (each.config for each in change.report.conversions if each.config)
    is_shared = any(other.built == config.built and other.used != config.used for other in others)
    found = builder.call(config.used, _PREPARES)
    given = argument(found[1], 1, parameter) if found and config.used != config.built else None
    if not (is_shared and given) and (point := _where_it_is_built(config, builder)):
        return point
    if found and given:
        return InsertionPoint(builder, found[0], given, given, is_shared=is_shared)
    raise NotEditableError("a library builds and uses the config, so there is no line of yours to edit")


def _where_it_is_built(config: ConfigSource, builder: EditBuilder) -> InsertionPoint | None:
    is_one_call = config.completed == config.used and config.used and config.used.call_end
    if is_one_call or not (found := builder.call(config.completed)):
        return None
    editor, call = found
    source = editor.source
    built, used = (builder.call(location) for location in (config.built, config.used))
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
            return InsertionPoint(builder, editor, expression, start)
        case _:
            return None
    assert isinstance(statement, ast.stmt)
    while isinstance(block := source.parent(statement), _BLOCKS) and start not in ast.walk(block):
        if used and used[1] in ast.walk(block):
            return None  # The next round of a loop would find the config changed.
        statement = block
    if not editor.stands_alone(statement):
        return None
    return InsertionPoint(builder, editor, expression, start, inline(source, holder), statement)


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
