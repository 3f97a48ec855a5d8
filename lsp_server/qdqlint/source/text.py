"""A Python file's text, with its lines and its syntax tree."""

from __future__ import annotations

import ast
import bisect
import io
import re
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress, count

from qdqlint.report import Location
from qdqlint.report.gc_pause import gc_paused
from qdqlint.source.files import encoding_of

_LINE_END = re.compile(r"\r\n|\r|\n")
"""Unlike `str.splitlines`, Python and LSP do not end a line at a form feed."""
_IGNORE = re.compile(r"#\s*qdqlint:\s*ignore(?:\[([^\]]*)\]|(?![\w\[]))")


@dataclass(frozen=True, order=True, slots=True)
class Position:
    """A place between two characters of a text."""

    line: int
    """Counts from 1."""
    column: int
    """Counts code points from 0."""


@dataclass(frozen=True, order=True, slots=True)
class Span:
    """The text from `start` up to `end`."""

    start: Position
    end: Position


class Source:
    """One text of a Python file. Its syntax tree and comments are worked out when first asked for."""

    is_python = True

    def __init__(self, text: str) -> None:
        self.text = text
        self.lines = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")
        self.underlines: dict[tuple[Location, str | None], Span] = {}
        """What `span_of` has found so far."""

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_END.finditer(self.text))]

    def newline(self, number: int) -> str:
        """The end of that line, or of the one above it where it has none."""
        line = max(1, min(number, len(self.lines) - 1))
        match = _LINE_END.search(self.text, self._starts[line - 1])
        return match.group() if match else "\n"

    @property
    def encoding(self) -> str:
        """The one that its coding line names."""
        try:
            return encoding_of("\n".join(self.lines[:2]).encode("ascii", "replace"))
        except SyntaxError:  # Python knows no such encoding, and says so when the file is run.
            return "utf-8"

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 1 <= number <= len(self.lines) else ""

    def indent(self, number: int) -> str:
        line = self.line(number)
        return line[: len(line) - len(line.lstrip(" \t\f"))]

    def line_end(self, number: int) -> Position:
        return Position(number, len(self.line(number)))

    def is_continued(self, number: int) -> bool:
        """Whether a backslash joins this line to the one above it."""
        return self.line(number - 1).endswith("\\") and not self.comment(number - 1)

    def offset(self, position: Position) -> int:
        if position.line > len(self.lines):
            return len(self.text)
        return self._starts[position.line - 1] + min(position.column, len(self.line(position.line)))

    def position(self, offset: int) -> Position:
        line = bisect.bisect_right(self._starts, offset)
        return Position(line, offset - self._starts[line - 1])

    @cached_property
    def tree(self) -> ast.Module | None:
        """None while the text does not parse."""
        try:
            with warnings.catch_warnings(), gc_paused():
                warnings.simplefilter("ignore")
                return ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None

    @cached_property
    def meaning(self) -> str | None:
        """Equal for texts that differ in comments and formatting only."""
        try:
            return ast.dump(self.tree) if self.tree else None
        except RecursionError:
            return None

    @cached_property
    def nodes(self) -> list[ast.expr | ast.stmt]:
        """Outermost first, in an order that formatting does not change."""
        return [node for node in self._parents if isinstance(node, (ast.expr, ast.stmt))]

    @cached_property
    def _nodes_by_line(self) -> dict[int, list[ast.expr | ast.stmt]]:
        found = defaultdict(list)
        for node in self.nodes:
            found[node.lineno].append(node)
        return found

    def nodes_on(self, line: int) -> list[ast.expr | ast.stmt]:
        return self._nodes_by_line.get(line, [])

    @cached_property
    def calls_by_end(self) -> dict[tuple[int | None, int | None], ast.Call]:
        calls = (node for node in self.nodes if isinstance(node, ast.Call))
        return {(call.end_lineno, call.end_col_offset): call for call in calls}

    @cached_property
    def quote(self) -> str:
        """The quotation mark that most of its strings have."""
        strings = (node for node in self.nodes if isinstance(node, ast.Constant) and type(node.value) is str)
        marks = [text[-1:] for text in map(self.segment, strings) if not text.endswith(('"""', "'''"))]
        return "'" if marks.count("'") > marks.count('"') else '"'

    @cached_property
    def imported(self) -> dict[str, str]:
        """The full name of what each import binds, in any scope."""
        found: dict[str, str] = {}
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
        return found

    @cached_property
    def top_level_names(self) -> dict[str, ast.stmt]:
        """Each with the first statement that imports, defines or assigns it."""
        statements = reversed(self.tree.body) if self.tree else ()
        return {name: statement for statement in statements for name in bound_names(statement)}

    @cached_property
    @gc_paused()
    def _parents(self) -> dict[ast.AST, ast.AST]:
        """In the order of `ast.walk`."""
        parents: dict[ast.AST, ast.AST] = {}
        queue: list[ast.AST] = [self.tree] if self.tree else []
        for parent in queue:
            for child in ast.iter_child_nodes(parent):
                parents[child] = parent
                queue.append(child)
        return parents

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while parent := self.parent(node):
            yield (node := parent)

    def span(self, node: ast.expr | ast.stmt | ast.keyword | ast.alias | ast.arg) -> Span:
        end = self._from_utf8(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return Span(self._from_utf8(node.lineno, node.col_offset), end)

    def _from_utf8(self, line: int, column: int) -> Position:
        before = self.line(line).encode("utf-8", "replace")[:column]
        return Position(line, len(before.decode(errors="ignore")))

    def segment(self, node: ast.expr | ast.stmt | ast.keyword) -> str:
        span = self.span(node)
        return self.between(span.start, span.end)

    def between(self, start: Position, end: Position) -> str:
        return self.text[self.offset(start) : self.offset(end)]

    def line_span(self, number: int) -> Span:
        end = len(self.line(number).rstrip())
        return Span(Position(number, min(end, len(self.indent(number)))), Position(number, end))

    @cached_property
    def _comments(self) -> dict[int, str]:
        found = {}
        numbers = list(compress(count(1), self.lines))  # A folded text is mostly empty lines.
        try:
            for token in tokenize.generate_tokens(io.StringIO("\n".join(filter(None, self.lines))).readline):
                if token.type == tokenize.COMMENT:
                    found[numbers[token.start[0] - 1]] = token.string
        except (tokenize.TokenError, SyntaxError, UnicodeError):
            # Half-typed code must not bring silenced lines back.
            return {number: self.line(number) for number in numbers}
        return found

    def comment(self, number: int) -> str:
        return self._comments.get(number, "") if "#" in self.line(number) else ""

    def code_end(self, number: int) -> Position:
        """The end of a line's code, ahead of its comment."""
        line = self.line(number).rstrip()
        comment = self.comment(number).rstrip()
        return Position(number, len(line.removesuffix(comment).rstrip() if comment.startswith("#") else line))

    def is_inside_a_string(self, line: int) -> bool:
        return any(each.lineno < line < (each.end_lineno or 0) for each in self.strings_on(line))

    def strings_on(self, line: int) -> list[ast.Constant | ast.JoinedStr]:
        """The literals that have a part of their text there."""
        return [each for each in self._strings if each.lineno <= line <= (each.end_lineno or 0)]

    @cached_property
    def _strings(self) -> list[ast.Constant | ast.JoinedStr]:
        literals = (node for node in self.nodes if isinstance(node, ast.Constant | ast.JoinedStr))
        whole = (node for node in literals if not isinstance(self.parent(node), ast.JoinedStr))
        return [node for node in whole if isinstance(node, ast.JoinedStr) or type(node.value) is str]

    def ignores(self, line: int, code: str) -> bool:
        """Whether the line has `# qdqlint: ignore[code, ...]`, or `# qdqlint: ignore` for every code."""
        if "qdqlint" not in self.line(line):
            return False
        # A config in a string has comments of its own.
        comment = self._comments.get(line) or self.line(line) * self.is_inside_a_string(line)
        match = _IGNORE.search(comment)
        return match is not None and (match[1] is None or code in map(str.strip, match[1].split(",")))


def bound_names(statement: ast.AST) -> set[str]:
    """What an import, a definition or an assignment gives a meaning to. `import a.b` binds `a` and `a.b`."""
    match statement:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            names = {alias.asname or alias.name for alias in aliases}
            return names | {name.partition(".")[0] for name in names}
        case ast.Assign() | ast.AnnAssign():
            stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            return {node.id for node in stored if isinstance(node.ctx, ast.Store)}
    return set()


@lru_cache(maxsize=128)
def parsed(text: str) -> Source:
    return Source(text)
