"""The parts of a YAML text with their offsets, and the spelling of new values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

_PLAIN = re.compile(r"(?!(?i:true|false|yes|no|on|off|null)$)[A-Za-z_][\w.]*", re.ASCII)


@dataclass
class Node:
    """An alias is a node of its own, where a loader would give the one that it names."""

    kind: Literal["scalar", "alias", "mapping", "sequence"]
    start: int
    end: int
    value: str | None = None
    style: str = ""
    """A scalar's quote, or `flow` for a collection in brackets."""
    anchor: str | None = None
    children: list[Node] = field(default_factory=list)
    """A mapping's keys and values take turns."""

    @property
    def entries(self) -> list[tuple[Node, Node]]:
        children = self.children if self.kind == "mapping" else []
        return list(zip(children[::2], children[1::2], strict=True))

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


def parse(text: str) -> Node | None:
    """The first document. None if there is none, or the text is no YAML."""
    import yaml  # Not for a project without YAML.

    opened = [Node("sequence", 0, 0)]
    try:
        events: list[Any] = list(yaml.parse(text, yaml.SafeLoader))
    except yaml.YAMLError:
        return None
    for event in events:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.ScalarEvent):
            end = max(start, len(text[:end].rstrip()))  # A block of text ends on the next line.
            opened[-1].children.append(
                Node("scalar", start, end, event.value, event.style or "", event.anchor)
            )
        elif isinstance(event, yaml.AliasEvent):
            opened[-1].children.append(Node("alias", start, end))
        elif isinstance(event, yaml.CollectionStartEvent):
            node = Node("sequence", start, end, None, "flow" * bool(event.flow_style), event.anchor)
            node.kind = "mapping" if isinstance(event, yaml.MappingStartEvent) else "sequence"
            opened[-1].children.append(node)
            opened.append(node)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = opened.pop()
            node.end = end if node.style else node.children[-1].end
    return next(iter(opened[0].children), None)


def scalar(value: str, quote: str = "") -> str:
    """With that quote, and without one only where none is needed."""
    if not quote and _PLAIN.fullmatch(value):
        return value
    if (quote == "'" or (not quote and "\\" in value)) and value.isprintable() and value.isascii():
        return "'" + value.replace("'", "''") + "'"
    return json.dumps(value)
