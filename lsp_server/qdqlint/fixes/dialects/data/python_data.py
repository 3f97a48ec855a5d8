"""Edits data that is written as Python: keyword arguments, dicts and lists."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from typing import Any

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.arguments import is_in_reach
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.data.differences import Table, TableChange, list_change, removals
from qdqlint.fixes.syntax import resolved
from qdqlint.source import layout
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.ranges import callee
from qdqlint.source.text import Span

_Container = ast.Call | ast.Dict | ast.List


def python_literal(value: Any, quote: str = '"') -> str:
    match value:
        case str():
            is_raw = "\\" in value and value.isascii() and value.isprintable() and quote not in value
            return f"r{quote}{value}{quote}" if is_raw and value[-1] != "\\" else string_literal(value, quote)
        case Code(text):
            return text
        case dict():
            pairs = (f"{python_literal(x, quote)}: {python_literal(value[x], quote)}" for x in value)
            return f"{{{', '.join(pairs)}}}"
        case list():
            return f"[{', '.join(python_literal(each, quote) for each in value)}]"
    return repr(value)


class PythonData:
    """`classes` are those whose keyword arguments are a table, as `dict`'s are."""

    def __init__(self, change: ConfigChange, file: EditableFile, classes: Collection[str]) -> None:
        self._change, self._file, self._source = change, file, file.source
        self._classes = {"dict", *classes}

    def update(self, table: ast.Call | ast.Dict, old: Table, new: Table) -> None:
        written = self._entries(table)
        change = TableChange.of(written, old, new)
        is_hidden = change.added or any(key not in written and key not in new for key in old)
        if isinstance(table, ast.Call) and unpacks(table) and is_hidden:
            raise NotEditableError(f"the arguments of {callee(table)} are unpacked")
        for key in change.changed:
            self._update_value(written[key][1], old.get(key), new[key])
        items = [self._entry(table, key, new[key]) for key in change.added]
        spans = self._item_spans(table)
        removed = [spans.index(written[key][0]) for key in change.removed]
        self._exchange(table, removed, items)

    def _entries(self, table: ast.Call | ast.Dict) -> dict[str, tuple[Span, ast.expr]]:
        if isinstance(table, ast.Call):
            return {x.arg: (self._source.span(x), x.value) for x in table.keywords if x.arg}
        entries = zip(table.keys, self._item_spans(table), table.values, strict=True)
        return {
            str(key.value): (span, value) for key, span, value in entries if isinstance(key, ast.Constant)
        }

    def _item_spans(self, container: _Container) -> list[Span]:
        source = self._source
        if isinstance(container, ast.Call):
            return [source.span(each) for each in container.keywords]
        firsts = lasts = container.elts if isinstance(container, ast.List) else container.values
        if isinstance(container, ast.Dict):
            firsts = [key or value for key, value in zip(container.keys, lasts, strict=True)]
        starts = [layout.start_with_brackets(source, each) for each in firsts]
        limits = [*(source.span(each).start for each in firsts[1:]), source.span(container).end]
        ends = (
            layout.end_with_brackets(source, each, limit) for each, limit in zip(lasts, limits, strict=False)
        )
        return list(map(Span, starts, ends))

    def _entry(self, table: ast.Call | ast.Dict, key: str, value: Any) -> str:
        name = f"{key}=" if isinstance(table, ast.Call) else f"{python_literal(key, self._file.quote)}: "
        return name + python_literal(value, self._file.quote)

    def _exchange(self, container: _Container, removed: list[int], items: Sequence[str]) -> None:
        """New items take the place of the last one that is removed, or else go last."""
        file, spans = self._file, self._item_spans(container)
        if not spans:
            end = self._source.span(container).end
            file.insert(self._source.position(self._source.offset(end) - 1), ", ".join(items))
            return
        there = spans[removed[-1] if removed else -1]
        gap = ",\n" if there.start.column == len(self._source.indent(there.start.line)) else ", "
        if items and removed:
            file.replace(spans[removed.pop()], gap.join(items))
        elif items:
            file.append(there, "".join(gap + each for each in items))
        for start, end in removals([(each.start, each.end) for each in spans], removed):
            file.replace(Span(start, end), "")

    def _update_value(self, given: ast.expr, old: Any, new: Any) -> None:
        value, quote = self._own_value(given), self._file.quote
        if isinstance(old, dict) and isinstance(new, dict):
            if self._is_table(value) and isinstance(value, ast.Call | ast.Dict):
                return self.update(value, old, new)
            if old and all(new.get(key) == each for key, each in old.items()):
                added = python_literal({key: each for key, each in new.items() if key not in old}, quote)
                return self._unpack(given, "{**", added[1:])
        if isinstance(old, list) and isinstance(new, list) and new:
            items = value.elts if isinstance(value, ast.List) else []
            written = [each.value if isinstance(each, ast.Constant) else each for each in items]
            if change := list_change(written, old, new):
                if isinstance(value, ast.List):
                    return self._exchange(value, change[0], [python_literal(x, quote) for x in change[1]])
                # One item may have been given without a list.
                is_list = len(old) > 1 or isinstance(resolved(self._source, given), ast.List)
                if old and is_list and change[1]:
                    return self._unpack(given, "[*", python_literal(change[1], quote)[1:])
        text = python_literal(new, self._source.segment(value)[-1] if _is_string(value) else quote)
        if layout.inline(self._source, value) != text:
            self._file.replace(self._source.span(value), text)
        return None

    def _unpack(self, given: ast.expr, opening: str, rest: str) -> None:
        is_tight = layout.binds_tightly(given) or isinstance(given, ast.ListComp | ast.DictComp)
        self._file.surround(given, opening + "(" * (not is_tight), ")" * (not is_tight) + f", {rest}")

    def _is_table(self, value: ast.expr) -> bool:
        if isinstance(value, ast.Call):
            return callee(value) in self._classes and not (value.args or unpacks(value))
        return isinstance(value, ast.Dict) and all(isinstance(key, ast.Constant) for key in value.keys)

    def _own_value(self, given: ast.expr) -> ast.expr:
        """What a variable is assigned, if nothing else reads it. Else `given` itself."""
        value = resolved(self._source, given)
        if value is given or not isinstance(given, ast.Name):
            return given
        names = [x for x in self._source.nodes if isinstance(x, ast.Name) and x.id == given.id]
        parameters = (x.arg for x in ast.walk(self._source.tree or given) if isinstance(x, ast.arg))
        is_alone = len(names) == 2 and given.id not in parameters
        is_ours = is_in_reach(self._file, value, given) and not self._change.is_exported(self._file, value)
        return value if is_alone and is_ours else given


def _is_string(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and isinstance(value.value, str)
