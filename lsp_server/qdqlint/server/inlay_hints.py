"""`textDocument/inlayHint`: `int8 · 15.9 dB · 97%` after each line that defines a layer."""

from __future__ import annotations

from itertools import chain

from lsprotocol import types

from qdqlint.printable import printable
from qdqlint.report import Layer
from qdqlint.rules.summary import loss_name
from qdqlint.rules.wording import counted
from qdqlint.server.layer_labels import label_of
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.diagnostics.diagnosis import grouped
from qdqlint.session.diagnostics.view import DiagnosisView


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
        for line, (index, worst, count) in _defined_on(script, path, lines).items():
            position = ls.documents.position(source, script.view.code_end(path, line))
            # A line of `forward` may call several layers, and its hint is only about the op.
            op = f"{worst.op}: " * (worst.functional and path not in script.view.diagnosis.outlines)
            label = printable(origin + op) + label_of(script.view, index, worst)
            label += f" (worst of {count})" * (count > 1) + " · stale" * bool(script.staleness)
            tooltip = _tooltip(script.view, index, worst, count)
            hints.append(types.InlayHint(position, label, tooltip=tooltip, padding_left=True))
    return hints


def _defined_on(script: Script, path: str, lines: range) -> dict[int, tuple[int, Layer, int]]:
    """The worst layer of each line with the index of its conversion, and how many layers the line has."""
    view = script.view
    if path in view.diagnosis.outlines:
        found = {line: [view.layers_on(path, line)] for line in lines}
    else:
        found = grouped(view.on_lines(view.diagnosis.layers_by_definition, path, lines))
    return {
        line: (*view.worst_of(view.diagnosis.worst_first(map(view.worst_of, lists))), sum(map(len, lists)))
        for line, lists in found.items()
        if any(x.local or x.weight_bytes or view.problem_of_layer(index, x) for index, x in chain(*lists))
    }


def _tooltip(view: DiagnosisView, index: int, layer: Layer, count: int) -> str:
    """A plain string, which every client shows as it is."""
    if problem := view.problem_of_layer(index, layer):
        text = f"{problem.message}. Hover over the code for the cause and the fix."
    else:
        which = f"{layer.fqn}, the worst of {counted(count, 'layer')}" if count > 1 else layer.fqn
        loss = loss_name(view.report.conversions[index])
        text = f"{which}: its precision, its local SQNR (higher is better), and its share of the {loss}."
    if (mistake := view.mistake_of_model(index)) and mistake is not problem:
        text = f"Mend this first: {mistake.message}. {text}"
    return printable(text)
