"""Changes to one file that keep its style, and leave the rest of it alone."""

from __future__ import annotations

import ast
import contextlib
import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from qdqlint.source import layout
from qdqlint.source.calls import changed_arguments
from qdqlint.source.text import Position, Source, Span, parsed
from qdqlint.source.yaml_source import source_of

_INDENT = "    "
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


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
    is_new: bool = False
    """Whether the edit creates the file, which then must not exist."""

    @property
    def source(self) -> Source:
        return source_of(self.path, self.before)

    @property
    def after(self) -> str:
        source, text = self.source, self.before
        for edit in reversed(self.edits):
            text = text[: source.offset(edit.span.start)] + edit.text + text[source.offset(edit.span.end) :]
        return text

    def diff(self, name: str) -> str:
        """A unified diff of the text, for a file of this name."""
        old, new = _LINE.findall(self.source.text), _LINE.findall(self.after)
        lines = difflib.unified_diff(old, new, "/dev/null" if self.is_new else f"a/{name}", f"b/{name}")
        return "".join(x if x[-1] in "\r\n" else f"{x}\n\\ No newline at end of file\n" for x in lines)


def new_file(path: str, text: str) -> FileEdit:
    return FileEdit(path, "", (TextEdit(Span(Position(1, 0), Position(1, 0)), text),), is_new=True)


def edit_between(path: str, before: str, after: str) -> FileEdit:
    """Replaces the lines that differ, so that an editor keeps its cursor and its folds."""
    source, (old, new) = parsed(before), (_LINE.findall(text) for text in (before, after))
    starts = [source.position(offset) for offset in accumulate(map(len, old), initial=0)]
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    changes = (each for each in matcher.get_opcodes() if each[0] != "equal")
    edits = (TextEdit(Span(starts[a], starts[b]), "".join(new[c:d])) for _, a, b, c, d in changes)
    return FileEdit(path, before, tuple(edits))


@dataclass(frozen=True, order=True, slots=True)
class Import:
    """`import module`, or with a `name`, `from module import name`."""

    module: str
    name: str | None = None

    def __str__(self) -> str:
        return f"from {self.module} import {self.name}" if self.name else f"import {self.module}"


def string_literal(text: str, quote: str = '"') -> str:
    """ASCII only, so that it fits a file of any encoding."""
    return quote + text.encode("unicode_escape").decode().replace(quote, f"\\{quote}") + quote


class EditableFile:
    """A file that parses, with the edits that have been made to it so far. One of YAML takes only `add_edit`.

    Code is given with `\\n` and four spaces, and is written with the file's own line ends and indentation.
    """

    def __init__(self, path: str, source: Source) -> None:
        assert source.tree or not source.is_python
        self.path = path
        self.source = source
        self.quote = source.quote
        self._edits: list[TextEdit] = []
        body = source.tree.body if source.tree else []
        firsts = (first for node in body for first in getattr(node, "body", [])[:1])
        self.unit = next(filter(None, (self._indent(node.lineno) for node in firsts)), _INDENT)

    def _indent(self, line: int) -> str:
        return self.source.indent(line).rpartition("\f")[2]

    def _write(self, span: Span, code: str, like: int) -> None:
        """Further lines are indented like the line `like`."""
        code = re.sub(rf"(?m)^(?:{_INDENT})+", lambda match: self.unit * (len(match[0]) // 4), code)
        first, *rest = code.split("\n")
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

    def add_edit(self, edit: TextEdit) -> None:
        """Its text is written as it is."""
        self._edits.append(edit)

    def extract(self, node: ast.expr, code: str) -> str:
        """Puts `code` in the place of `node`. Returns the node on one line, with the edits made inside it."""
        span, text = self.source.span(node), self.source.text
        inside = [each for each in self._edits if span.start <= each.span.start <= each.span.end <= span.end]
        self._edits = [each for each in self._edits if each not in inside]
        after = FileEdit(self.path, text, tuple(sorted(inside, key=lambda each: each.span))).after
        start, end = self.source.offset(span.start), self.source.offset(span.end) + len(after) - len(text)
        edited = Source(f"({after[start:end]})")
        self.replace(span, code)
        return layout.inline(edited, next(each for each in edited.nodes if isinstance(each, ast.expr)))

    def rewrite(self, node: ast.expr, code: str) -> None:
        """What `code` keeps of the node, be it the whole or some arguments, stays as it is laid out."""
        before, kept, after = code.rpartition(layout.inline(self.source, node))
        if kept:
            self.surround(node, before, after)
        elif arguments := changed_arguments(node, code):
            for old, new in arguments:
                self.rewrite(old, new)
        else:
            self.replace(self.source.span(node), code)

    def insert(self, position: Position, code: str) -> None:
        self._write(Span(position, position), code, position.line)

    def append(self, span: Span, code: str) -> None:
        """Further lines are indented like the span's first."""
        self._write(Span(span.end, span.end), code, span.start.line)

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        span = self.source.span(node)
        for position, code in ((span.start, before), (span.end, after)):
            if code:
                self._write(Span(position, position), code, node.lineno)

    def add_after(self, statement: ast.stmt, code: str) -> None:
        """On a line of its own, past the statement's comment."""
        end = self.source.line_end(statement.end_lineno or statement.lineno)
        self._write(Span(end, end), f"\n{code}", statement.lineno)

    def add_before(self, statement: ast.stmt, code: str) -> None:
        """Above the statement's decorators, and above the comment that introduces it."""
        line = layout.line_of_statement(self.source, statement)
        self._add_lines(layout.introduction(self.source, statement), code, like=line)

    def _add_lines(self, line: int, code: str, like: int | None = None) -> None:
        start = Position(line, 0)
        self._write(Span(start, start), f"{code}\n", like or line)
        if not code.startswith("\n"):
            self._edits[-1] = TextEdit(Span(start, start), self._indent(like or line) + self._edits[-1].text)

    def move(self, statement: ast.stmt, neighbour: ast.stmt, after: bool) -> None:
        """Within its block, and with its comments. Its text is not rewritten, so no string can change."""
        source = self.source
        start = Position(layout.introduction(source, statement), 0)
        end = source.line_end(statement.end_lineno or 0)
        text, newline = source.between(start, end), source.newline(start.line)
        if after:
            there = source.line_end(neighbour.end_lineno or 0)
            lines, text = Span(start, Position(end.line + 1, 0)), newline + text
        else:
            there = Position(layout.introduction(source, neighbour), 0)
            lines, text = Span(source.line_end(start.line - 1), end), text + newline
        self._edits += TextEdit(lines, ""), TextEdit(Span(there, there), text)

    def remove(self, statement: ast.stmt) -> None:
        """It stands alone, and not on the first line. Its comments stay."""
        span = self.source.span(statement)
        comments = [*layout.comments_within(self.source, span), self.source.comment(span.end.line)]
        # With the line end before it, so that code can still be added after it.
        lines = Span(self.source.line_end(span.start.line - 1), self.source.line_end(span.end.line))
        self._write(lines, "".join(f"\n{each}" for each in comments if each), statement.lineno)

    def replace_method_call(self, call: ast.Call, code: str) -> None:
        """`code` takes the place of `b(c)` in `a.b(c)`. If it is empty, the dot goes too."""
        assert isinstance(call.func, ast.Attribute)
        source, method_end, end = self.source, self.source.span(call.func).end, self.source.span(call).end
        start = layout.end_with_brackets(source, call.func.value, method_end)
        if code:
            start = Position(method_end.line, method_end.column - len(call.func.attr))
        elif layout.comments_within(source, Span(start, method_end)):
            dot = layout.punctuation(source, start, method_end).find(".")
            start = source.position(source.offset(start) + dot)
        # The brackets of `(a.b)(c)` have to close.
        closing = layout.punctuation(source, method_end, end).partition("(")[0].count(")")
        self.replace(Span(start, end), code + ")" * closing)

    def add_last(self, container: ast.Call | ast.Dict, *items: str) -> None:
        """After the last argument or entry."""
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

    def add_first(self, table: ast.Dict, items: Sequence[str]) -> None:
        if table.keys[0]:
            self.add_items(table.keys[0], items)
        else:
            start = self.source.span(table).start
            self.insert(Position(start.line, start.column + 1), "".join(f"{item}, " for item in items))

    def add_items(self, before: ast.expr | ast.alias, items: Sequence[str]) -> None:
        """Into a list, a dict or an import, ahead of the item that starts with `before`."""
        start = layout.start_with_brackets(self.source, before)
        if start.column == len(self.source.indent(start.line)) and not self.source.is_continued(start.line):
            self._add_lines(start.line, "\n".join(f"{item}," for item in items))
        else:
            self.insert(start, "".join(item.replace("\n", "") + ", " for item in items))

    def remove_item(self, item: ast.expr, following: ast.expr) -> None:
        self.replace(Span(*(layout.start_with_brackets(self.source, each) for each in (item, following))), "")

    def add_definitions(self, definitions: Sequence[str], above: ast.stmt) -> None:
        if definitions:
            first = layout.introduction(self.source, above)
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
