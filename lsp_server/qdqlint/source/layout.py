"""What the syntax tree leaves out: comments, brackets that only group, and line breaks."""

from __future__ import annotations

import ast
import re

from qdqlint.source.text import Position, Source, Span

_COMMENT = re.compile(r"#[^\r\n]*")
_STRING_OR_BREAK = re.compile(
    r"""(?P<string>(?P<quote>'''|\"\"\"|'|")(?:\\.|[^\\])*?(?P=quote))"""
    r"|(?:[ \t\f]*(?:#[^\n]*|\\)?\n)+[ \t\f]*",
    re.DOTALL,
)


def inline(source: Source, node: ast.expr) -> str:
    """A copy of an expression as the user wrote it, on one line and without its comments."""
    text = source.segment(node).replace("\r\n", "\n").replace("\r", "\n")

    def joined(match: re.Match[str]) -> str:
        is_tight = text[match.start() - 1] in "([{" or text[match.end() : match.end() + 1] in ")]}.,"
        return match["string"] or ("" if is_tight and not text[match.start() - 1].isdigit() else " ")

    line = _STRING_OR_BREAK.sub(joined, text) if "\n" in text else text
    if "\n" in line:  # It has a string of several lines.
        return ast.unparse(node)
    return f"({line})" if isinstance(node, ast.NamedExpr) else line


def binds_tightly(node: ast.expr) -> bool:
    """Whether `.name` after it applies to all of it."""
    return isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)


def primary(source: Source, node: ast.expr) -> str:
    """`inline`, in a form that `.name` may follow."""
    return inline(source, node) if binds_tightly(node) else f"({inline(source, node)})"


def punctuation(source: Source, start: Position, end: Position) -> str:
    """The text between two neighbouring nodes, with spaces for its comments."""
    return _COMMENT.sub(lambda match: " " * len(match[0]), source.between(start, end))


def end_with_brackets(source: Source, node: ast.expr | ast.keyword, limit: Position) -> Position:
    """Past the brackets that group the node. Nothing but punctuation lies between it and `limit`."""
    end = source.span(node).end
    return source.position(source.offset(end) + punctuation(source, end, limit).rfind(")") + 1)


def start_with_brackets(source: Source, item: ast.expr | ast.alias) -> Position:
    """Of an item of a list, a dict or an import."""
    start, container = source.span(item).start, source.parent(item)
    if not isinstance(container, ast.List | ast.Dict):
        return start
    ends = (source.span(each).end for each in ast.iter_child_nodes(container) if isinstance(each, ast.expr))
    previous = max((end for end in ends if end <= start), default=source.span(container).start)
    bracket = punctuation(source, previous, start).find("(")
    return start if bracket < 0 else source.position(source.offset(previous) + bracket)


def line_of_statement(source: Source, statement: ast.stmt) -> int:
    """Where its logical line begins, which is above its decorators and whatever it follows after a `;`."""
    first, earlier = first_line(statement), _statement_before(source, statement)
    return line_of_statement(source, earlier) if earlier and earlier.end_lineno == first else first


def first_line(statement: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(statement, "decorator_list", [])
    return (decorators[0] if decorators else statement).lineno


def introduction(source: Source, statement: ast.stmt) -> int:
    """The first line of the comment above it. Lines 1 and 2 may name the interpreter and the encoding."""
    first, earlier = line_of_statement(source, statement), _statement_before(source, statement)
    highest = max(3, (earlier.end_lineno or 0) + 1 if earlier else 0)
    while first > highest and source.line(first - 1).lstrip().startswith("#"):
        first -= 1
    return first


def stands_alone(source: Source, statement: ast.stmt) -> bool:
    """Whether nothing but a comment shares its lines."""
    span = source.span(statement)
    rest = source.line(span.end.line)[span.end.column :].strip()
    is_first = span.start.column == len(source.indent(span.start.line))
    return is_first and rest[:1] in ("", "#") and not source.is_continued(span.start.line)


def block_of(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    blocks = (getattr(source.parent(statement), name, []) for name in ("body", "orelse", "finalbody"))
    return next(block for block in blocks if statement in block)


def _statement_before(source: Source, statement: ast.stmt) -> ast.stmt | None:
    block = block_of(source, statement)
    index = block.index(statement)
    return block[index - 1] if index else None


def comments_within(source: Source, span: Span) -> list[str]:
    if "#" not in source.between(span.start, span.end):
        return []
    found = (source.comment(line) for line in range(span.start.line, span.end.line))
    return list(filter(None, found))
