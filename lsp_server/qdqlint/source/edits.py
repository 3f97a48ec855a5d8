"""Changes to one file that keep its style, and leave the rest of it alone."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from qdqlint.source import layout
from qdqlint.source.text import Position, Source, Span, parsed

_INDENT = "    "
_PLAIN = re.compile(r"[\w.]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class TextEdit:
    """Text that replaces a span."""

    span: Span
    text: str


@dataclass(frozen=True, slots=True)
class FileEdit:
    """All the changes to one file, in order of position."""

    path: str
    before: str
    """The only text that these edits may be applied to."""
    edits: tuple[TextEdit, ...]

    @property
    def source(self) -> Source:
        return parsed(self.before)

    @property
    def after(self) -> str:
        source, text = self.source, self.before
        for edit in reversed(self.edits):
            text = text[: source.offset(edit.span.start)] + edit.text + text[source.offset(edit.span.end) :]
        return text


@dataclass(frozen=True, order=True, slots=True)
class Import:
    """`import module`, or with a `name`, `from module import name`."""

    module: str
    name: str | None = None

    def __str__(self) -> str:
        return f"from {self.module} import {self.name}" if self.name else f"import {self.module}"


def string_literal(text: str, quote: str = '"') -> str:
    """ASCII only, so that it fits a file of any encoding."""
    if _PLAIN.fullmatch(text):
        return f'"{text}"' if quote == '"' else f"'{text}'"
    escaped = "".join(json.dumps(char)[1:-1] if ord(char) < 128 else ascii(char)[1:-1] for char in text)
    return f'"{escaped}"' if quote == '"' else "'" + escaped.replace('\\"', '"').replace("'", "\\'") + "'"


class Editor:
    """Collects edits. Code is given with `\\n` and four spaces, and is written in the file's own way."""

    def __init__(self, path: str, source: Source) -> None:
        assert source.tree
        self.source = source
        self._tree = source.tree
        self.path = path
        self._edits: list[TextEdit] = []
        blocks = (node.body[0] for node in source.tree.body if isinstance(getattr(node, "body", None), list))  # type: ignore[attr-defined]
        self._unit = next(filter(None, (self._indent(node.lineno) for node in blocks)), _INDENT)

    @property
    def quote(self) -> str:
        return _usual_quote(self.source)

    def _indent(self, line: int) -> str:
        return self.source.indent(line).rpartition("\f")[2]

    def _write(self, span: Span, code: str, like: int) -> None:
        """Further lines are indented like the line `like`."""
        first, *rest = (
            re.sub(rf"^(?:{_INDENT})+", lambda m: self._unit * (len(m[0]) // 4), line)
            for line in code.split("\n")
        )
        indent, newline = self._indent(like), self.source.newline(span.start.line)
        self._edits.append(TextEdit(span, newline.join([first, *(line and indent + line for line in rest)])))

    def replace(self, span: Span, code: str) -> None:
        """The comments of the old code move above its statement."""
        if comments := layout.comments_within(self.source, span):
            statements = (node for node in self.source.nodes if isinstance(node, ast.stmt))
            around = (node for node in statements if self.source.span(node).start <= span.start)
            with self.ahead():
                line = layout.line_of_statement(self.source, max(around, key=self.source.span))
                self._add_lines(line, "\n".join(comments))
        self._write(span, code, span.start.line)

    def rewrite(self, node: ast.expr, code: str) -> None:
        """Where `code` holds the node's own text, that stays as it is laid out."""
        before, kept, after = code.rpartition(layout.inline(self.source, node))
        if kept:
            self.surround(node, before, after)
        else:
            self.replace(self.source.span(node), code)

    def insert(self, position: Position, code: str) -> None:
        self._write(Span(position, position), code, position.line)

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        span = self.source.span(node)
        for position, code in ((span.start, before), (span.end, after)):
            if code:
                self._write(Span(position, position), code, node.lineno)

    def add_after(self, statement: ast.stmt, code: str) -> None:
        """On a line of its own, past the statement's comment."""
        end = self._end_of(statement.end_lineno or statement.lineno)
        self._write(Span(end, end), f"\n{code}", statement.lineno)

    def add_before(self, statement: ast.stmt, code: str) -> None:
        """Above the statement's decorators, and above the comment that introduces it."""
        line = layout.line_of_statement(self.source, statement)
        self._add_lines(self._introduction(statement), code, like=line)

    def _introduction(self, statement: ast.stmt) -> int:
        """The first line of the comment above it. The first two lines may name an interpreter or encoding."""
        first = layout.line_of_statement(self.source, statement)
        earlier = layout.statement_before(self.source, statement)
        highest = max(3, (earlier.end_lineno or 0) + 1 if earlier else 0)
        while first > highest and self.source.line(first - 1).lstrip().startswith("#"):
            first -= 1
        return first

    def _add_lines(self, line: int, code: str, like: int | None = None) -> None:
        start = Position(line, 0)
        self._write(Span(start, start), f"{code}\n", like or line)
        if not code.startswith("\n"):
            self._edits[-1] = TextEdit(Span(start, start), self._indent(like or line) + self._edits[-1].text)

    def _end_of(self, line: int) -> Position:
        return Position(line, len(self.source.line(line)))

    def remove(self, statement: ast.stmt) -> None:
        """It stands alone, and not on the first line. Its comments stay."""
        span = self.source.span(statement)
        comments = [*layout.comments_within(self.source, span), self.source.comment(span.end.line)]
        # With the line end before it, so that code can still be added after it.
        lines = Span(self._end_of(span.start.line - 1), self._end_of(span.end.line))
        self._write(lines, "".join(f"\n{each}" for each in comments if each), statement.lineno)

    def remove_method_call(self, call: ast.Call) -> None:
        """Leaves `a` of `a.b(c)`."""
        assert isinstance(call.func, ast.Attribute)
        source, method_end = self.source, self.source.span(call.func).end
        start = layout.end_with_brackets(source, call.func.value, method_end)
        if layout.comments_within(source, Span(start, method_end)):
            start = source.position(
                source.offset(start) + layout.punctuation(source, start, method_end).find(".")
            )
        self._replace_rest(call, start, "")

    def replace_method_call(self, call: ast.Call, code: str) -> None:
        """`code` takes the place of `b(c)` in `a.b(c)`."""
        assert isinstance(call.func, ast.Attribute)
        method_end = self.source.span(call.func).end
        self._replace_rest(call, Position(method_end.line, method_end.column - len(call.func.attr)), code)

    def _replace_rest(self, call: ast.Call, start: Position, code: str) -> None:
        method_end, end = self.source.span(call.func).end, self.source.span(call).end
        # The brackets of `(a.b)(c)` have to close.
        closing = layout.punctuation(self.source, method_end, end).partition("(")[0].count(")")
        self.replace(Span(start, end), code + ")" * closing)

    def stands_alone(self, statement: ast.stmt) -> bool:
        """Whether nothing but a comment shares its lines."""
        span = self.source.span(statement)
        rest = self.source.line(span.end.line)[span.end.column :].strip()
        return span.start.column == len(self.source.indent(span.start.line)) and rest[:1] in ("", "#")

    def add_argument(self, call: ast.Call, code: str) -> None:
        self.add_last(call, [code])

    def add_last(self, container: ast.Call | ast.Dict, items: Sequence[str]) -> None:
        source, end = self.source, self.source.span(container).end
        closing = Position(end.line, end.column - 1)
        given: Sequence[ast.expr | ast.keyword]
        if isinstance(container, ast.Call):
            given, opening = [*container.args, *container.keywords], source.span(container.func).end
        else:
            given, opening = container.values, source.span(container).start
        if not given:
            self.insert(closing, ", ".join(items))
            return
        last = max(given, key=source.span)
        end = layout.end_with_brackets(source, last, closing)
        gap = "\n" if last.lineno > opening.line and end.line < closing.line else " "
        self._write(Span(end, end), "".join(f",{gap}{item}" for item in items), last.lineno)

    def add_items(self, before: ast.expr | ast.alias, items: Sequence[str]) -> None:
        """Into a list, a dict or an import, ahead of the item that starts with `before`."""
        start = layout.start_with_brackets(self.source, before)
        if start.column == len(self.source.indent(start.line)) and not self._is_continued(start.line):
            self._add_lines(start.line, "\n".join(f"{item}," for item in items))
        else:
            self.insert(start, "".join(item.replace("\n", "") + ", " for item in items))

    def _is_continued(self, line: int) -> bool:
        """By a backslash, and so perhaps outside brackets."""
        return self.source.line(line - 1).endswith("\\")

    def remove_item(self, item: ast.expr, following: ast.expr) -> None:
        self.replace(Span(*(layout.start_with_brackets(self.source, each) for each in (item, following))), "")

    def binding(self, name: str, above: ast.stmt | None = None) -> ast.stmt | None:
        """The module-level statement that gives `name` its meaning, if one does so above `above`."""
        found = None
        for statement in self._tree.body:
            if statement is above:
                break
            if name in _bound_names(statement):
                found = statement
        return found

    def top_level(self, node: ast.AST) -> ast.stmt:
        statement = [node, *self.source.ancestors(node)][-2]
        assert isinstance(statement, ast.stmt)
        return statement

    def add_definitions(self, definitions: Sequence[str], above: ast.stmt) -> None:
        if definitions:
            first = self._introduction(above)
            blank = next((n for n in range(2) if self.source.line(first - 1 - n).strip()), 2)
            self.add_before(above, "\n" * (2 - blank) + "\n\n\n".join(definitions) + "\n\n")

    @contextlib.contextmanager
    def ahead(self) -> Iterator[None]:
        """What the block inserts comes before what was inserted at the same position earlier."""
        earlier, self._edits = self._edits, []
        yield
        self._edits += earlier

    def finish(self) -> FileEdit:
        return FileEdit(self.path, self.source.text, tuple(sorted(self._edits, key=lambda edit: edit.span)))


@lru_cache(maxsize=4)
def _usual_quote(source: Source) -> str:
    strings = (
        node for node in source.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    marks = [source.segment(node)[-3:] for node in strings]
    marks = [mark[-1:] for mark in marks if mark not in ('"""', "'''")]
    return "'" if marks.count("'") > marks.count('"') else '"'


@lru_cache(maxsize=512)
def _bound_names(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Import(names) | ast.ImportFrom(names=names):
            return {alias.asname or alias.name.partition(".")[0] for alias in names}
        case ast.Assign() | ast.AnnAssign():
            stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            return {node.id for node in stored if isinstance(node.ctx, ast.Store)}
    return set()
