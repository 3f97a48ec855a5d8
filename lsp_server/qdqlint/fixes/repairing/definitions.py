"""Cuts a module into its top-level definitions, each with its comments and a digest."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from qdqlint.source.edits import Import
from qdqlint.source.layout import first_line
from qdqlint.source.text import Source, bound_names

_DIGEST_LENGTH = 8


@dataclass(frozen=True, eq=False)
class TopLevel:
    """A top-level statement, with the comments around it and the docstring that follows it."""

    source: Source
    statements: tuple[ast.stmt, ...]
    lines: range

    @cached_property
    def text(self) -> str:
        return "\n".join(map(self.source.line, self.lines)).rstrip()

    @cached_property
    def names(self) -> set[str]:
        """Those that it binds."""
        return set().union(*map(bound_names, self.statements))

    @cached_property
    def uses(self) -> set[str]:
        """The names that it takes from its module."""
        nodes = (node for statement in self.statements for node in ast.walk(statement))
        return {node.id for node in nodes if isinstance(node, ast.Name)} & self.source.top_level_names.keys()

    @cached_property
    def comments(self) -> list[str]:
        return list(filter(None, map(self.source.comment, self.lines)))

    @cached_property
    def imports(self) -> list[Import]:
        """Empty unless it is one import statement."""
        match self.statements:
            case [ast.Import(aliases)]:
                return [Import(ast.unparse(each)) for each in aliases]
            case [ast.ImportFrom(module, aliases, level)]:
                return [Import("." * level + (module or ""), ast.unparse(each)) for each in aliases]
        return []

    @cached_property
    def digest(self) -> str:
        """Formatting does not change it, and neither does the version of Python."""
        words = " ".join(self.comments).replace("#", " ").split()
        return short_digest(repr((_plain(list(self.statements)), words)))


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]


def top_levels(source: Source) -> list[TopLevel]:
    """All that follows the module's docstring."""
    assert source.tree
    body, groups = source.tree.body, list[list[ast.stmt]]()
    docstring = [each for each in body[:1] if _is_docstring(each)]
    for statement in body[len(docstring) :]:
        if groups and (_is_docstring(statement) or statement.lineno == groups[-1][-1].end_lineno):
            groups[-1].append(statement)
        else:
            groups.append([statement])
    starts = [*_starts(source, groups, docstring), len(source.lines) + 1]
    return [TopLevel(source, tuple(each), range(*starts[n : n + 2])) for n, each in enumerate(groups)]


def _starts(source: Source, groups: list[list[ast.stmt]], docstring: list[ast.stmt]) -> Iterator[int]:
    """An indented comment still belongs to the definition above it."""
    for earlier, group in zip([docstring, *groups], groups, strict=False):
        first = first_line(group[0])
        gap = range((earlier[-1].end_lineno or 0) + 1 if earlier else 1, first)
        yield next((number for number in gap if source.line(number).startswith("#")), first)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


def _plain(node: object) -> object:
    """`ast.dump` without the empty fields that each Python adds, and without a docstring's layout."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return str(node.value.value).split()
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
        return type(node).__name__, {name: _plain(value) for name, value in fields}
    return list(map(_plain, node)) if isinstance(node, list) else node
