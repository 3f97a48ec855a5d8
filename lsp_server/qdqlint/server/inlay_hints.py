"""`textDocument/inlayHint`: `int8 · 15.9 dB · 97%` after each line that defines a layer."""

from __future__ import annotations

import os
from collections import defaultdict

from lsprotocol import types

from qdqlint.report import Layer
from qdqlint.rules.summary import precision
from qdqlint.rules.wording import counted, decibels, percent
from qdqlint.server.documents import path_of
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server


def register(server: Server) -> None:
    server.feature(types.TEXT_DOCUMENT_INLAY_HINT)(inlay_hints)


def inlay_hints(ls: Server, params: types.InlayHintParams) -> list[types.InlayHint]:
    path = path_of(params.text_document.uri)
    source = ls.documents.source(path) if path else None
    if not path or not source:
        return []
    lines = range(params.range.start.line + 1, min(params.range.end.line + 1, len(source.lines)) + 1)
    scripts = [
        each for each in ls.scripts.using(path) if each.session.settings.inlay_hints and each.session.record
    ]
    hints = []
    for script in scripts:
        origin = f"{os.path.basename(script.path)}: " * (len(scripts) > 1)
        for line, layers in _defined_on(script, path, lines).items():
            worst = max(layers, key=lambda layer: layer.impact or 0.0)
            which = f"{worst.fqn}, the worst of {counted(len(layers), 'layer')}" if layers[1:] else worst.fqn
            hints.append(
                types.InlayHint(
                    ls.documents.position(source, source.code_end(line)),
                    origin + _label(worst, len(layers)) + " · stale" * bool(script.staleness),
                    tooltip=f"{which}: precision, local SQNR, and share of the output error",
                    padding_left=True,
                )
            )
    return hints


def _defined_on(script: Script, path: str, lines: range) -> dict[int, list[Layer]]:
    view = script.view
    if path in view.judgement.outlines:
        found = {line: [layer for _, layer in view.layers_on(path, line)] for line in lines}
    else:
        found = defaultdict(list)
        for location, layers in view.judgement.layers_by_definition.items():
            if (line := view.line_of(location, path)) and line in lines:
                found[line] += layers
    return {line: layers for line, layers in found.items() if any(map(_has_news, layers))}


def _has_news(layer: Layer) -> bool:
    return layer.local is not None or layer.weight_bytes > 0


def _label(layer: Layer, count: int) -> str:
    figure = layer.own_sqnr_db
    parts = [precision(layer)]
    if figure is not None:
        parts += [decibels(figure), *[percent(layer.impact)] * (layer.impact is not None)]
    return " · ".join(parts) + f" (worst of {count})" * (count > 1)
