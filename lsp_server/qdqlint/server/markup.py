"""Rich text as plain data, which is written as Markdown or as plain text, whichever the client prefers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from textwrap import indent

from lsprotocol import types

from qdqlint.printable import printable
from qdqlint.server import markdown


@dataclass(frozen=True)
class Paragraph:
    """`lead` is set in bold, and `separator` stands between it and `text`."""

    text: str = ""
    lead: str = ""
    separator: str = ": "

    def as_markdown(self) -> str:
        return self._joined(self.lead and f"**{markdown.escaped(self.lead)}**", markdown.escaped(self.text))

    def as_plain_text(self) -> str:
        return self._joined(printable(self.lead), printable(self.text))

    def _joined(self, *parts: str) -> str:
        return self.separator.join(filter(None, parts))


@dataclass(frozen=True)
class Note:
    """A remark in italics."""

    text: str

    def as_markdown(self) -> str:
        return f"*{markdown.escaped(self.text)}*"

    def as_plain_text(self) -> str:
        return printable(self.text)


@dataclass(frozen=True)
class Advice:
    """Our own Markdown, with no markup but code spans, which read well as plain text too."""

    text: str

    def as_markdown(self) -> str:
        return f"**What to do**: {self.text}"

    def as_plain_text(self) -> str:
        return f"What to do: {self.text}"


@dataclass(frozen=True)
class Code:
    """Python to paste."""

    text: str

    def as_markdown(self) -> str:
        return markdown.code_block(self.text)

    def as_plain_text(self) -> str:
        return indent(self.text, "    ")


@dataclass(frozen=True)
class Table:
    """The columns after the first `text_columns` are right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | Paragraph]]
    text_columns: int = 1

    def as_markdown(self) -> str:
        header, *rows = ([cell.as_markdown() for cell in row] for row in self._cells())
        return markdown.table(header, rows, self.text_columns)

    def as_plain_text(self) -> str:
        columns = []
        for index, cells in enumerate(zip(*self._cells(), strict=True)):
            texts = [cell.as_plain_text() for cell in cells]
            pad, width = str.ljust if index < self.text_columns else str.rjust, max(map(len, texts))
            columns.append([pad(text, width) for text in texts])
        return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))

    def _cells(self) -> list[list[Paragraph]]:
        return [[Paragraph(x) if isinstance(x, str) else x for x in row] for row in (self.header, *self.rows)]


Block = Paragraph | Note | Advice | Code | Table


def content_of(sections: Iterable[Sequence[Block]], formats: Sequence[str] | None) -> types.MarkupContent:
    """`formats` are the client's, in the order of its preference. Every client takes plain text."""
    known = (types.MarkupKind.Markdown, types.MarkupKind.PlainText)
    if next((each for each in formats or () if each in known), None) == types.MarkupKind.Markdown:
        texts = ("\n\n".join(block.as_markdown() for block in each) for each in sections)
        return types.MarkupContent(types.MarkupKind.Markdown, "\n\n---\n\n".join(texts))
    texts = ("\n\n".join(block.as_plain_text() for block in each) for each in sections)
    return types.MarkupContent(types.MarkupKind.PlainText, "\n\n\n".join(texts))
