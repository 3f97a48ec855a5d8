"""Edits data that is written as YAML, in a file or in a Python string, and keeps its comments and style."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.dialects.data.differences import Table, TableChange, list_change, removals
from qdqlint.report import Location
from qdqlint.source import yaml_nodes
from qdqlint.source.edits import TextEdit
from qdqlint.source.embedded import FILLED_IN, EmbeddedText, NotSpellableError
from qdqlint.source.text import Span
from qdqlint.source.yaml_nodes import Node

_WIDTH = 100
_LINE_END = re.compile(r"\r|\n|\Z")


class YamlData:
    """One YAML document, whose edits go to `builder`."""

    def __init__(self, builder: EditBuilder, path: str, root: Node, embedded: EmbeddedText | None) -> None:
        self._file, self._root, self._embedded = builder.any_file(path), root, embedded
        self._text = embedded.text if embedded else self._file.source.text
        self._is_json = root.style == "flow" and all(key.style == '"' for key, _ in root.entries)
        nested = (x for node in root.walk() for x in node.entries if x[1].entries and not x[1].style)
        widths = (self._column(value.children[0].start) - self._column(key.start) for key, value in nested)
        self._unit = " " * next(widths, 2)

    @staticmethod
    def at(builder: EditBuilder, location: Location) -> YamlData | None:
        """The document that has a part on this line of today's text, if there is one that can be read."""
        source = builder.source(location.path)
        if source and not source.is_python:
            root = yaml_nodes.parse(source.text)
            return YamlData(builder, location.path, root, None) if root else None
        for literal in source.strings_on(location.line) if source else ():
            assert source
            if ":" in source.segment(literal) and (embedded := EmbeddedText(source, literal)).is_one_literal:
                root = yaml_nodes.parse(embedded.text)
                if root and root.entries:
                    return YamlData(builder, location.path, root, embedded)
        return None

    def scalars_on(self, line: int, value: str) -> list[Node]:
        return [x for x in self._root.walk() if x.value == value and self._line_of(x.start) == line]

    def parent_of(self, child: Node) -> Node:
        return next(node for node in self._root.walk() if any(each is child for each in node.children))

    def respell(self, old: Node, value: str) -> None:
        anchor = f"&{old.anchor} " if old.anchor else ""
        self._write(old.start, old.end, anchor + yaml_nodes.scalar(value, self._quote_like([old])))

    def update(self, table: Node, old: Table, new: Table) -> None:
        if table.kind != "mapping" or table.anchor:
            raise NotEditableError("that part of the YAML is shared with others, or filled in")
        entries = table.entries
        places = {str(key.value): place for place, (key, _) in enumerate(entries)}
        change = TableChange.of(places, old, new)
        if "<<" in places and any(key not in new and key not in places for key in old):
            raise NotEditableError("that part of the YAML is merged from another")
        for name in change.changed:
            self._update_value(table, *entries[places[name]], old.get(name), new[name])
        indent = self._column(entries[0][0].start) if entries else 0
        items = [self._entry(table, name, new[name], indent) for name in change.added]
        spans = [(key.start, value.end) for key, value in entries]
        self._exchange(table, spans, [places[name] for name in change.removed], items)

    def _update_value(self, table: Node, key: Node, value: Node, old: Any, new: Any) -> None:
        is_written_out = value.kind == "mapping" and all(
            FILLED_IN not in str(x.value) for x, _ in value.entries
        )
        if isinstance(old, dict) and isinstance(new, dict) and is_written_out:
            self.update(value, old, new)
        elif (
            isinstance(new, list) and new and value.kind == "sequence" and self._update_list(value, old, new)
        ):
            pass
        elif any(each.anchor for each in value.walk()):
            raise NotEditableError("that part of the YAML is shared with others")
        elif isinstance(new, str) and value.value:
            if new != value.value:
                self.respell(value, new)
        else:
            first, *rest = self._entry(table, str(key.value), new, self._column(key.start)).split("\n")
            self._write(key.start, value.end, self._comments_ahead(key.start, value) + first)
            if rest:  # After the line's comment.
                self._write(end := self._line_end(value.end), end, "".join(f"\n{each}" for each in rest))

    def _update_list(self, node: Node, old: Any, new: list[Any]) -> bool:
        if not (change := list_change([each.value for each in node.children], old or [], new)):
            return False
        quote = self._quote_like(node.children)
        # In double quotes, each backslash of a pattern would take two.
        items = [self._flow(each, "" if quote == '"' and "\\" in str(each) else quote) for each in change[1]]
        spans = [(each.start, each.end) for each in node.children]
        if not node.style:
            spans = [(self._text.rfind("-", 0, start), end) for start, end in spans]
            items = [f"- {each}" for each in items]
        self._exchange(node, spans, change[0], items)
        return True

    def _exchange(
        self, node: Node, spans: Sequence[tuple[int, int]], removed: list[int], items: Sequence[str]
    ) -> None:
        """New items take the place of the last one that is removed, or else go last."""
        if not spans:
            self._write(node.end - 1, node.end - 1, ", ".join(items))
            return
        start, end = spans[removed[-1] if removed else -1]
        is_first_on_its_line = not self._text[start - self._column(start) : start].strip()
        gap = "\n" + " " * self._column(start) if is_first_on_its_line or not node.style else " "
        if not node.style:
            for place in removed:
                self._remove_lines(*spans[place], node)
            self._write(end := self._line_end(end), end, "".join(gap + each for each in items))
            return
        if items and removed:
            self._write(*spans[removed.pop()], f",{gap}".join(items))
        else:
            self._write(end, end, "".join(f",{gap}{each}" for each in items))
        for cut in removals(spans, removed):
            self._write(*cut, "")

    def _remove_lines(self, start: int, end: int, within: Node) -> None:
        """Their comments stay."""
        end, indent = self._line_end(end), " " * self._column(start)
        above = len(self._text[: start - len(indent)].removesuffix("\n").removesuffix("\r"))
        self._write(above, end, "".join(f"\n{indent}{each}" for each in self._comments(start, end, within)))

    def _comments_ahead(self, start: int, value: Node) -> str:
        indent = " " * self._column(start)
        return "".join(f"{each}\n{indent}" for each in self._comments(start, value.end, value))

    def _comments(self, start: int, end: int, within: Node) -> Iterator[str]:
        scalars = [range(each.start, each.end) for each in within.walk() if each.kind == "scalar"]
        position = start
        while (found := self._text.find("#", position, end)) >= 0:
            position = found + 1
            if not any(found in each for each in scalars):
                position = self._line_end(found)
                yield self._text[found:position]

    def _entry(self, table: Node, key: str, value: Any, indent: int) -> str:
        """Its further lines are indented for a key in that column."""
        if table.style:
            return f"{self._flow(key)}: {self._flow(value)}"
        return f"\n{' ' * indent}".join(self._block(key, value, indent))

    def _block(self, key: str, value: Any, indent: int) -> list[str]:
        name = self._flow(key)
        if isinstance(value, dict) and value:
            inner = [line for x in value for line in self._block(x, value[x], indent + len(self._unit))]
        elif isinstance(value, list) and indent + len(name + self._flow(value)) > _WIDTH:
            inner = [f"- {self._flow(each)}" for each in value]
        else:
            return [f"{name}: {self._flow(value)}"]
        return [f"{name}:", *(self._unit + line for line in inner)]

    def _flow(self, value: Any, quote: str = "") -> str:
        match value:
            case str():
                return yaml_nodes.scalar(value, '"' if self._is_json else quote)
            case dict():
                return f"{{{', '.join(f'{self._flow(x)}: {self._flow(value[x])}' for x in value)}}}"
            case list():
                return f"[{', '.join(map(self._flow, value))}]"
        return json.dumps(value)

    def _quote_like(self, nodes: Sequence[Node]) -> str:
        return next((each.style for each in nodes if each.style in ("'", '"')), "")

    def _column(self, offset: int) -> int:
        return offset - max(self._text.rfind(each, 0, offset) for each in "\r\n") - 1

    def _line_end(self, offset: int) -> int:
        found = _LINE_END.search(self._text, offset)
        assert found
        return found.start()

    def _line_of(self, offset: int) -> int:
        return self._embedded.line_of(offset) if self._embedded else self._file.source.position(offset).line

    def _write(self, start: int, end: int, text: str) -> None:
        if start == end and not text:
            return
        source = self._file.source
        if not self._embedded:
            span = Span(source.position(start), source.position(end))
            self._file.add_edit(TextEdit(span, text.replace("\n", source.newline(span.start.line))))
            return
        try:
            self._file.add_edit(self._embedded.edit(start, end, text))
        except NotSpellableError:
            raise NotEditableError("the raw string that holds the YAML cannot hold the new text") from None
