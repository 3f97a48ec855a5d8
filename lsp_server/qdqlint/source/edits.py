"""Changes to one file that leave the rest of it, and its habits, alone."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from qdqlint.source.text import Position, Source, Span, parsed

_INDENT = "    "
_PLAIN = re.compile(r"[\w.]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class TextEdit:
    span: Span
    text: str


@dataclass(frozen=True, slots=True)
class FileEdit:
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
        self._unit = next(filter(None, (source.indent(node.lineno) for node in blocks)), _INDENT)

    @property
    def quote(self) -> str:
        return _usual_quote(self.source)

    def _styled(self, code: str, indent: str) -> str:
        lines = [
            re.sub(rf"^(?:{_INDENT})+", lambda m: self._unit * (len(m[0]) // 4), line)
            for line in code.split("\n")
        ]
        return self.source.newline.join([lines[0], *(indent + line if line else "" for line in lines[1:])])

    def replace(self, span: Span, code: str) -> None:
        self._edits.append(TextEdit(span, self._styled(code, self.source.indent(span.start.line))))

    def insert(self, position: Position, code: str) -> None:
        self.replace(Span(position, position), code)

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        span = self.source.span(node)
        self.insert(span.start, before)
        self._edits.append(
            TextEdit(Span(span.end, span.end), self._styled(after, self.source.indent(node.lineno)))
        )

    def add_after(self, statement: ast.stmt, code: str) -> None:
        """On a line of its own, past the statement's comment."""
        last = statement.end_lineno or statement.lineno
        end = Position(last, len(self.source.line(last)))
        self._edits.append(
            TextEdit(Span(end, end), self._styled(f"\n{code}", self.source.indent(statement.lineno)))
        )

    def add_before(self, statement: ast.stmt, code: str) -> None:
        """Above the statement's decorators, and above the comment that introduces it."""
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        while first > 3 and self.source.line(first - 1).lstrip().startswith("#"):
            first -= 1
        self.insert(Position(first, len(self.source.indent(first))), f"{code}\n")
        self._indent_the_rest(first)

    def remove(self, statement: ast.stmt) -> None:
        last = statement.end_lineno or statement.lineno
        self.replace(Span(Position(statement.lineno, 0), Position(last + 1, 0)), "")

    def stands_alone(self, statement: ast.stmt) -> bool:
        """Whether nothing but a comment shares its lines."""
        span = self.source.span(statement)
        rest = self.source.line(span.end.line)[span.end.column :].strip()
        return span.start.column == len(self.source.indent(span.start.line)) and rest[:1] in ("", "#")

    def add_argument(self, call: ast.Call, code: str) -> None:
        given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        closing = self.source.span(call).end
        if not given:
            self.insert(Position(closing.line, closing.column - 1), code)
            return
        last = max(given, key=self.source.span)
        end = self.source.span(last).end
        between = self.source.text[self.source.offset(end) : self.source.offset(closing) - 1]
        if ")" in re.sub(r"#.*", "", between):  # The last argument is in brackets of its own.
            comma = "" if re.sub(r"#.*", "", between).rstrip().endswith(",") else ","
            self.insert(Position(closing.line, closing.column - 1), f"{comma} {code}")
        elif last.lineno > call.func.end_lineno and end.line < closing.line:  # type: ignore[operator]
            indent = self.source.indent(last.lineno)
            self._edits.append(TextEdit(Span(end, end), self._styled(f",\n{code}", indent)))
        else:
            self.insert(end, f", {code}")

    def add_items(self, before: ast.expr | ast.alias, items: Sequence[str]) -> None:
        """Into a list, a dict, a call or an import, ahead of the item that starts with `before`."""
        start = self.source.span(before).start
        if start.column == len(self.source.indent(start.line)):
            self.insert(start, "".join(f"{item},\n" for item in items))
            self._indent_the_rest(start.line)
        else:
            self.insert(start, "".join(item.replace("\n", "") + ", " for item in items))

    def remove_item(self, item: ast.expr, following: ast.expr) -> None:
        self.replace(Span(self.source.span(item).start, self.source.span(following).start), "")

    def _indent_the_rest(self, line: int) -> None:
        last = self._edits.pop()
        self._edits.append(TextEdit(last.span, last.text + self.source.indent(line)))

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

    def add_imports(self, imports: Iterable[Import], above: ast.stmt) -> None:
        missing = sorted({each for each in imports if not self.binding(each.name or each.module, above)})
        earlier = self._tree.body[: self._tree.body.index(above)]
        present = [
            node
            for node in earlier
            if isinstance(node, ast.Import | ast.ImportFrom) and self.stands_alone(node)
        ]
        by_module: dict[str, list[str]] = {}
        for each in missing:
            by_module.setdefault(each.module, []).extend(filter(None, [each.name]))
        for module, names in by_module.items():
            if names and self._extend_import(present, module, names):
                continue
            line = f"from {module} import {', '.join(names)}" if names else f"import {module}"
            is_standard = _is_standard(module)
            kin = [node for node in present if _is_standard(_module_of(node)) == is_standard]
            kin = [
                node for node in kin if _module_of(node).partition(".")[0] == module.partition(".")[0]
            ] or kin
            smaller = [
                node
                for node in kin
                if (isinstance(node, ast.ImportFrom), _module_of(node)) <= (bool(names), module)
            ]
            future = [node for node in present if _module_of(node) == "__future__"]
            if smaller or (future and not kin[1:]) or (present and not is_standard):
                self.add_after((smaller or kin or present)[-1], line)
            else:
                self.add_before(next((node for node in kin or present if node not in future), above), line)

    def _extend_import(self, present: Sequence[ast.stmt], module: str, names: Sequence[str]) -> bool:
        for node in present:
            if isinstance(node, ast.ImportFrom) and (node.module, node.level) == (module, 0):
                before = [each for each in node.names if each.name > names[0]]
                if before:
                    self.add_items(before[0], names)
                elif node.names[0].name != "*":
                    last = node.names[-1]
                    gap = "\n" if last.lineno > node.lineno else " "
                    self.insert(self.source.span(last).end, "".join(f",{gap}{name}" for name in names))
                return True
        return False

    def add_definitions(self, definitions: Sequence[str], above: ast.stmt) -> None:
        if definitions:
            first = min(node.lineno for node in (above, *getattr(above, "decorator_list", ())))
            while first > 1 and self.source.line(first - 1).lstrip().startswith("#"):
                first -= 1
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


def _module_of(node: ast.Import | ast.ImportFrom) -> str:
    return node.names[0].name if isinstance(node, ast.Import) else node.module or ""


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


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
