"""Finds where a config object is complete, which is where more overrides can go."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.code import ORIGINAL, Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.name_lists import having, remove_from_loops, statements_for
from qdqlint.fixes.syntax import argument, own_statement, scope_of, unused_name
from qdqlint.report import ConfigSource
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.layout import binds_tightly, inline, stands_alone
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

_BLOCKS = (ast.For, ast.While, ast.If, ast.With, ast.Try)
_PREPARES = ("prepare_pt2e", "prepare_qat_pt2e", "prepare_fx", "prepare_qat_fx")


@dataclass(frozen=True)
class InsertionPoint:
    """Where a dialect adds overrides to a config that is built by `set_...` methods."""

    builder: EditBuilder
    file: EditableFile
    expression: ast.expr
    """Its value is the config."""
    start: ast.AST
    """Where the building of the config begins."""
    variable: str | None = None
    statement: ast.stmt | None = None
    """After it, `variable` holds the whole config, and may be given another."""
    is_shared: bool = False
    """Whether other conversions use the same object, which must therefore not be changed."""
    moved: list[Code] = field(default_factory=list)
    """The value of a `variable` that is still to be written, and the statements that follow it."""

    def use(self, code: Code) -> str:
        return self.builder.use(self.file, code, self.start)

    def wrap(self, code: Code) -> None:
        self.builder.wrap(self.file, self.expression, code, self.start)

    def with_a_variable(self, wanted: str, value: Code = ORIGINAL) -> InsertionPoint:
        """A point at which statements can be added, where the expression can be moved into one of its own."""
        if self.variable or not own_statement(self.file.source, self.expression):
            return self
        return replace(self, variable=unused_name(self.file.source, wanted), moved=[value])

    def add_statement(self, code: Code) -> None:
        """Needs a `variable`."""
        if self.statement:
            self.file.add_after(self.statement, self.use(code))
        else:
            self.moved.append(code)

    def add_call(self, call: Code) -> None:
        """Calls one more method on the config."""
        if self.variable:
            self.add_statement(call.inside(f"{self.variable}."))
        else:
            self.wrap(Code.join(".", [self.as_receiver(ORIGINAL), call]))

    def add_calls(self, by_name: Mapping[str, Code]) -> None:
        """Each call has `NAME` for its layer's name."""
        if not self.variable:
            for name, call in by_name.items():
                self.add_call(having(call, string_literal(name, self.file.quote)))
            return
        statements = {name: call.inside(f"{self.variable}.") for name, call in by_name.items()}
        for statement in statements_for(self.file, statements):
            self.add_statement(statement)

    def remove_from_loops(self, names: Collection[str]) -> None:
        """Of those in which an earlier fix set this config."""

        def is_meant(statement: ast.stmt) -> bool:
            return isinstance(statement, ast.Expr) and statement.value in self.setters

        remove_from_loops(self.file, names, is_meant)

    def finish(self) -> None:
        """Moves the expression, with all edits inside it, if statements were added for it."""
        if self.moved[1:] and (statement := own_statement(self.file.source, self.expression)):
            value, *added = self.moved
            text = value.text.replace(ORIGINAL.text, self.file.extract(self.expression, str(self.variable)))
            assignment = Code(f"{self.variable} = {text}", value.needs)
            self.builder.insert(self.file, statement, Code.join("\n", [assignment, *added]))

    def as_receiver(self, config: Code) -> Code:
        return config if binds_tightly(self.expression) else config.inside("(", ")")

    @cached_property
    def setters(self) -> list[ast.Call]:
        """The calls of `set_...` methods on this config that the file holds."""
        source, inside = self.file.source, set(ast.walk(self.expression))
        calls = (call for call in source.calls_by_end.values() if callee(call).startswith("set_"))
        near = (call for call in calls if scope_of(source, call) is scope_of(source, self.expression))
        return [call for call in near if call in inside or self.is_variable(receiver(call))]

    def calls_of(self, method: str, module_name: str | None = None) -> list[ast.Call]:
        """With `module_name`, only those whose first argument is that string."""
        calls = (call for call in self.setters if callee(call) == method)
        named = ((call, getattr(argument(call, 0, "module_name"), "value", None)) for call in calls)
        return [call for call, name in named if module_name in (None, name)]

    def is_variable(self, node: ast.expr) -> bool:
        if self.variable is None:
            return False
        return (node.id if isinstance(node, ast.Name) else ast.unparse(node)) == _normalized(self.variable)

    def can_copy(self, file: EditableFile, expression: ast.expr) -> bool:
        """Whether `expression`, from `file`'s file, means the same here."""
        names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
        if file is not self.file:
            return not names
        same_scope = scope_of(file.source, expression) is scope_of(file.source, self.expression)
        return same_scope or names <= file.source.top_level_names.keys()


@lru_cache(maxsize=64)
def _normalized(code: str) -> str:
    return ast.unparse(ast.parse(code))


def receiver(call: ast.expr) -> ast.expr:
    """`a.b` for `a.b.set_c().set_d()`."""
    match call:
        case ast.Call(ast.Attribute(config, method)) if method.startswith("set_"):
            return receiver(config)
    return call


def locate(change: ConfigChange, parameter: str) -> InsertionPoint:
    """`parameter` is the name of the second argument of the call that takes the config."""
    config, builder = change.config, change.builder
    if not config.built:
        raise NotEditableError("the config is not built in your own code")
    others = (each.config for each in change.report.conversions if each.config)
    is_shared = any(other.built == config.built and other.used != config.used for other in others)
    is_shared = is_shared or bool((built := builder.call(config.built)) and change.is_exported(*built))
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
    file, call = found
    source = file.source
    built, used = (builder.call(location) for location in (config.built, config.used))
    start = built[1] if built and built[0] is file else call
    expression = _whole_chain(source, call)
    match statement := source.parent(expression):
        case ast.Assign([ast.Name() | ast.Attribute() as target]) | ast.AnnAssign(target):
            holder: ast.expr = target
        case ast.Expr() if isinstance(receiver(expression), ast.Name | ast.Attribute):
            holder = receiver(expression)
            if scope_of(source, start) is not scope_of(source, call) and _is_parameter(source, holder):
                return None  # A parameter: giving it another value would not reach the caller.
        case ast.Return() | ast.Call() | ast.keyword() | ast.List():
            return InsertionPoint(builder, file, expression, start)
        case _:
            return None
    assert isinstance(statement, ast.stmt)
    while isinstance(block := source.parent(statement), _BLOCKS) and start not in ast.walk(block):
        if used and used[1] in ast.walk(block):
            return None  # The next round of a loop would find the config changed.
        statement = block
    if not stands_alone(source, statement):
        return None
    return InsertionPoint(builder, file, expression, start, inline(source, holder), statement)


def _whole_chain(source: Source, call: ast.expr) -> ast.expr:
    match list(source.ancestors(call))[:2]:
        case ast.Attribute(attr=name), ast.Call() as outer if name.startswith("set_"):
            return _whole_chain(source, outer)
    return call


def _is_parameter(source: Source, holder: ast.expr) -> bool:
    """Or any other variable that its scope never assigns."""
    names = (node for node in ast.walk(scope_of(source, holder)) if isinstance(node, ast.Name))
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return isinstance(holder, ast.Name) and holder.id not in assigned
