"""`textDocument/definition`: from a layer's name in a string, or its line in an outline, to its own line."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from lsprotocol import types

from qdqlint.report import Location
from qdqlint.server.server import Server
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.source.text import Position, Source


def definition(ls: Server, params: types.DefinitionParams) -> list[types.Location] | None:
    path, source = ls.documents.find(params.text_document.uri)
    if not source:
        return None
    position = ls.documents.from_lsp(source, params.position)
    found = {
        (location.path, span): ls.documents.location(location.path, script.view.source(location.path), span)
        for script in ls.scripts.using(path)
        for location in _targets(script.view, path, source, position)
        if location and (span := script.view.span(location))
    }
    return list(found.values()) or None


def _targets(view: DiagnosisView, path: str, source: Source, position: Position) -> Iterator[Location | None]:
    if path in view.diagnosis.outlines:
        for _, each in view.layers_on(path, position.line):
            yield each.library_definition or each.definition
    elif name := _string_at(source, position):
        for index, conversion in enumerate(view.report.conversions):
            modules = (each for each in conversion.tree if each.name == name.removesuffix(".weight"))
            module, layer = next(modules, None), view.diagnosis.layer(index, name)
            from_library = module.from_library if module else bool(layer and layer.library_definition)
            in_outline = view.diagnosis.outline_location(index, module.name if module else name)
            if from_library and in_outline:
                yield in_outline
            elif found := module or layer:
                yield found.definition


def _string_at(source: Source, position: Position) -> str | None:
    for node in source.nodes_on(position.line):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            span = source.span(node)
            if span.start <= position <= span.end:
                return node.value
    return None
