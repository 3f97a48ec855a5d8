"""`textDocument/completion`: the model's names, inside the strings of a config."""

from __future__ import annotations

import re

from lsprotocol import types

from qdqlint.printable import printable
from qdqlint.server.layer_labels import label_of
from qdqlint.server.server import Server
from qdqlint.source.text import Position, Source, Span

OPTIONS = types.CompletionOptions(trigger_characters=['"', "'", "."])
_TAKES_NAMES = re.compile(
    r"set_module_name\w*|in_layers|\w*FqnToConfig|get_submodule|fuse_modules\w*|quantize_dynamic"
)
_STRINGS_AND_COMMENTS = re.compile(r""""[^"\n]*"|'[^'\n]*'|#.*""")
_BRACKETS = re.compile(r"(\w*)\(|\)")
_LOOK_BACK = 4000


def completion(ls: Server, params: types.CompletionParams) -> list[types.CompletionItem] | None:
    path, source = ls.documents.find(params.text_document.uri)
    span = source and _name_being_typed(source, ls.documents.from_lsp(source, params.position))
    if not (source and span):
        return None
    replaced, encoding = ls.documents.range(source, span), source.encoding
    items: dict[str, types.CompletionItem] = {}
    for script in ls.scripts.using(path):
        for index, conversion in enumerate(script.view.report.conversions):
            summaries = {module.name: module.summary for module in conversion.tree}
            for name in conversion.modules:
                layer = script.view.diagnosis.layer(index, name)
                items[name] = types.CompletionItem(
                    printable(name),
                    kind=types.CompletionItemKind.Field if layer else types.CompletionItemKind.Module,
                    detail=label_of(script.view, index, layer) if layer else summaries.get(name),
                    text_edit=types.TextEdit(replaced, _inside_a_string(name, encoding)),
                )
    return list(items.values())


def _inside_a_string(name: str, encoding: str) -> str:
    text = printable(re.sub(r"""(['"\\])""", r"\\\1", name))
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _name_being_typed(source: Source, cursor: Position) -> Span | None:
    """By the text alone, since half-typed code has no syntax tree."""
    offset = source.offset(cursor)
    code = _STRINGS_AND_COMMENTS.sub("", source.text[max(0, offset - _LOOK_BACK) : offset])
    opened = re.search(r"""(["'])([^"'\r\n]*)\Z""", code)
    calls: list[str] = []
    for bracket in _BRACKETS.finditer(code):
        calls = calls[:-1] if bracket[0] == ")" else [*calls, bracket[1]]
    if not opened or not any(map(_TAKES_NAMES.fullmatch, calls[-2:])):
        return None
    rest = re.match(rf"[\w.]*(?={opened[1]})", source.line(cursor.line)[cursor.column :])
    return Span(
        Position(cursor.line, cursor.column - len(opened[2])),
        Position(cursor.line, cursor.column + (rest.end() if rest else 0)),
    )
