"""`textDocument/inlayHint`: `int8 · 15.9 dB · 97%` after each line that defines a layer."""

from __future__ import annotations

from itertools import chain

from lsprotocol import types

from qdqlint.printable import printable
from qdqlint.report import Layer
from qdqlint.rules.summary import by_impact, loss_name, precision
from qdqlint.rules.wording import counted, decibels, percent
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.diagnostics.diagnosis import grouped


def inlay_hints(ls: Server, params: types.InlayHintParams) -> list[types.InlayHint]:
    path, source = ls.documents.find(params.text_document.uri)
    if not source:
        return []
    lines = range(params.range.start.line + 1, min(params.range.end.line + 1, len(source.lines)) + 1)
    with_results = (each for each in ls.scripts.using(path) if each.session.record)
    scripts = [each for each in with_results if each.session.settings.inlay_hints]
    hints = []
    for script in scripts:
        origin = f"{script.name}: " * (len(scripts) > 1)
        loss = " or ".join(dict.fromkeys(map(loss_name, script.view.report.conversions)))
        for line, (worst, count) in _defined_on(script, path, lines).items():
            which = f"{worst.fqn}, the worst of {counted(count, 'layer')}" if count > 1 else worst.fqn
            position = ls.documents.position(source, script.view.code_end(path, line))
            label = printable(origin) + _label(worst, count) + " · stale" * bool(script.staleness)
            tooltip = f"{printable(which)}: precision, local SQNR, and share of the {loss}"
            hints.append(types.InlayHint(position, label, tooltip=tooltip, padding_left=True))
    return hints


def _defined_on(script: Script, path: str, lines: range) -> dict[int, tuple[Layer, int]]:
    """The worst layer of each line, and how many it has."""
    view = script.view
    if path in view.diagnosis.outlines:
        found = {line: [[layer for _, layer in view.layers_on(path, line)]] for line in lines}
    else:
        found = grouped(view.on_lines(view.diagnosis.layers_by_definition, path, lines))
    return {
        line: (min((each[0] for each in lists), key=by_impact), sum(map(len, lists)))
        for line, lists in found.items()
        if any(layer.local is not None or layer.weight_bytes for layer in chain(*lists))
    }


def _label(layer: Layer, count: int) -> str:
    figure = layer.own_sqnr_db
    parts = [precision(layer)]
    if figure is not None:
        parts += [decibels(figure), *[percent(layer.impact)] * (layer.impact is not None)]
    return " · ".join(parts) + f" (worst of {count})" * (count > 1)
