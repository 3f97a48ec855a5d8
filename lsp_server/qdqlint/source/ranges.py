"""The piece of a line that a location stands for."""

from __future__ import annotations

import ast
from collections.abc import Collection

from qdqlint.report import Location
from qdqlint.report.yaml_text import scalar_pattern
from qdqlint.source.text import Position, Source, Span


def callee(call: ast.Call) -> str:
    """`c` for `a.b.c(...)`."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def unaliased_callee(source: Source, call: ast.Call) -> str:
    """`c` for `d(...)`, after `from a import c as d`."""
    name = callee(call)
    return source.imported.get(name, name).rpartition(".")[2] if isinstance(call.func, ast.Name) else name


def call_at(source: Source, location: Location, names: Collection[str] = ()) -> ast.Call | None:
    """`names` help where only the line is known."""
    if location.call_end and (call := source.calls_by_end.get(location.call_end)):
        return call
    everywhere = source.calls_by_end.values()
    calls = [call for call in everywhere if location.line in (call.lineno, call.func.end_lineno)]
    return next((call for call in calls if callee(call) in names), calls[0] if calls else None)


def span_of(source: Source, location: Location, quoted: str | None = None) -> Span:
    """What to underline: the string `quoted`, the attribute that a module is assigned to, or the callee."""
    if not (span := source.underlines.get((location, quoted))):
        node, span = _node_to_underline(source, location, quoted), source.line_span(location.line)
        if node and node.lineno == location.line:
            own = source.span(node)
            span = own if own.end.line == location.line else Span(own.start, span.end)
        if quoted and not isinstance(node, ast.Constant):
            spelled = yaml_scalars(source, location.line, quoted) or keywords(source, location.line, quoted)
            span = next(iter(spelled), span)
        source.underlines[location, quoted] = span
    return span


def keywords(source: Source, line: int, name: str) -> list[Span]:
    """Where a line gives a call an argument by that name."""
    given = (each for call in source.calls_by_end.values() for each in call.keywords)
    starts = (source.span(each).start for each in given if each.arg == name and each.lineno == line)
    return [Span(start, Position(line, start.column + len(name))) for start in starts]


def yaml_scalars(source: Source, line: int, value: str) -> list[Span]:
    """Where a line spells a value, with its quotes: in a YAML file, or in a string that holds a config."""
    matches = scalar_pattern(value).finditer(source.line(line))
    found = [Span(Position(line, each.start()), Position(line, each.end())) for each in matches]
    if not (found and source.is_python):
        return found
    strings = [source.span(each) for each in source.strings_on(line) if ":" in source.segment(each)]
    return [span for span in found if any(x.start < span.start and span.end < x.end for x in strings)]


def _node_to_underline(source: Source, location: Location, quoted: str | None) -> ast.expr | ast.stmt | None:
    on_line = source.nodes_on(location.line)
    for node in on_line if quoted else ():
        if isinstance(node, ast.Constant) and node.value == quoted:
            return node
    call = source.calls_by_end.get(location.call_end) if location.call_end else None
    statement = source.parent(call) if call else next(iter(on_line), None)
    match statement:
        case ast.Assign([ast.Attribute() as target]) | ast.AnnAssign(ast.Attribute() as target):
            if target.lineno == location.line:
                return target
        case ast.Assign(value=value) | ast.Return(value) | ast.Expr(value) if not call:
            return value
        case ast.AugAssign() if not call:
            return statement
    return call.func if call else None
