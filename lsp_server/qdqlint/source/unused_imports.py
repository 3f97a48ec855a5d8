"""Drops the imports whose last use an edit has replaced, which the user's linter would report."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from qdqlint.source.edits import EditableFile, FileEdit, edit_between
from qdqlint.source.layout import stands_alone
from qdqlint.source.text import Source, Span


def without_unused_imports(edit: FileEdit, is_exported: Callable[[str], bool]) -> FileEdit:
    """`is_exported` tells whether another file may take a name from this one."""
    if not (names := _replaced_imports(edit)):
        return edit
    text = after = edit.after
    for name in names:
        # Any other mention keeps it, as in `__all__`, in a type's string or in code that is commented out.
        if len(re.findall(rf"\b{name}\b", text)) == 1 and not is_exported(name):
            text = _without(EditableFile(edit.path, Source(text)), name)
    return edit if text == after else edit_between(edit.path, edit.before, text)


def _replaced_imports(edit: FileEdit) -> list[str]:
    source = edit.source
    replaced = (source.between(each.span.start, each.span.end) for each in edit.edits)
    words = set(re.findall(r"\w+", " ".join(replaced)))
    return sorted(word for word in words if isinstance(source.top_level_names.get(word), ast.ImportFrom))


def _without(file: EditableFile, name: str) -> str:
    source = file.source
    node = source.top_level_names.get(name)
    if not isinstance(node, ast.ImportFrom) or _is_wanted_unused(source, node):
        return source.text
    if len(node.names) > 1:
        file.replace(_span_with_comma(source, node, name), "")
    elif node.lineno > 1 and stands_alone(source, node) and _has_a_sibling(source, node):
        file.remove(node)
    return file.finish().after


def _is_wanted_unused(source: Source, node: ast.ImportFrom) -> bool:
    return any("noqa" in source.comment(line) for line in range(node.lineno, (node.end_lineno or 0) + 1))


def _span_with_comma(source: Source, node: ast.ImportFrom, name: str) -> Span:
    spans = list(map(source.span, node.names))
    index = [each.asname or each.name for each in node.names].index(name)
    if index + 1 < len(spans):
        return Span(spans[index].start, spans[index + 1].start)
    return Span(spans[index - 1].end, spans[index].end)


def _has_a_sibling(source: Source, node: ast.ImportFrom) -> bool:
    """Whether the file imports more from that package, so that whatever its import does still happens."""
    package = (node.module or "").partition(".")[0]
    return not node.level and sum(x.partition(".")[0] == package for x in source.imported.values()) > 1
