"""`textDocument/hover`: the layers of a line, a class or an override, and the stages of a lowering call."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from lsprotocol import types

from qdqlint.report import Layer
from qdqlint.rules.summary import by_impact, describe_inputs
from qdqlint.rules.wording import age, counted, listed, percent, size
from qdqlint.server.layer_tables import details, figures
from qdqlint.server.lowering_hover import of_lowerings
from qdqlint.server.markdown import code_block, escaped
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.uris import path_of
from qdqlint.session.diagnostics.view import DiagnosisView


def hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    path, line = path_of(params.text_document.uri), params.position.line + 1
    if not path:
        return None
    sections = [_section(script, path, line) for script in ls.scripts.using(path)]
    if not (text := "\n\n---\n\n".join(filter(None, sections))):
        return None
    source = ls.documents.source(path)
    span = ls.documents.range(source, source.line_span(line)) if source else None
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), span)


def _section(script: Script, path: str, line: int) -> str:
    view, record = script.view, script.session.record
    blocks = (
        list(_of_layers(script, path, line))
        or list(of_lowerings(view, path, line))
        or list(_of_containers(view, path, line))
        or list(_of_overrides(view, path, line))
    )
    if not blocks or not record:
        return ""
    origin = f"{script.name}, {age(time.time() - record.created_at)}"
    if len(record.report.conversions) == 1:
        origin += f"; {describe_inputs(record.report.conversions[0].inputs)}"
    stale = [f"**Stale: {escaped(script.staleness)}.**"] if script.staleness else []
    return "\n\n".join([*stale, *blocks, f"*{escaped(origin)}*"])


def _of_layers(script: Script, path: str, line: int) -> Iterator[str]:
    if not (layers := script.view.layers_on(path, line)):
        return
    index, worst = layers[0]
    yield figures(layers, script.view.report.conversions)
    yield from details(worst)
    is_flagged = (index, worst.fqn) in script.view.diagnosis.findings_by_layer
    for offer in script.offers.for_layer(index, worst)[:1] if is_flagged else ():
        if offer.obstacle:
            yield escaped(f"{offer.title}: this has to be done by hand, since {offer.obstacle}.")
            yield code_block(offer.obstacle.snippet)


def _of_containers(view: DiagnosisView, path: str, line: int) -> Iterator[str]:
    if outline := view.diagnosis.outlines.get(path):
        name = outline.name_on(line)
        built = {} if name is None else {outline.index: [name]}
    else:
        built = {
            each.index: each.names for each in view.on_line(view.diagnosis.instances_by_class, path, line)
        }
        for index, names in view.on_line(view.diagnosis.modules_by_definition, path, line):
            built[index] = built.get(index, []) + names
    for index, names in built.items():
        if layers := view.diagnosis.layers_within(index, names):
            title = listed([name or view.report.conversions[index].model for name in names])
            yield from _summed_up(f"**{escaped(title)}**:", view, index, layers)


def _of_overrides(view: DiagnosisView, path: str, line: int) -> Iterator[str]:
    for index, conversion in enumerate(view.report.conversions):
        for override in conversion.overrides:
            if override.scope != "filter" and view.line_of(override.location, path) == line:
                is_global = override.scope == "global"
                name = "The global config" if is_global else f"The rule for {override.pattern}"
                taken = [layer for each in override.taken if (layer := view.diagnosis.layer(index, each))]
                taken.sort(key=by_impact)
                title = f"**{escaped(name)}** {'excludes' if override.excludes else 'took'}"
                yield from _summed_up(title, view, index, taken)


def _summed_up(title: str, view: DiagnosisView, index: int, layers: Sequence[Layer]) -> Iterator[str]:
    parts = [counted(len(layers), "layer")]
    if layers:
        parts.append(f"{sum(layer.quantized for layer in layers)} quantized")
        parts.append(size(sum(layer.weight_bytes for layer in layers)))
    if shares := [layer.impact for layer in layers if layer.impact is not None]:
        parts.append(f"{percent(sum(shares))} of the output error")
    yield f"{title} {escaped(', '.join(parts))}"
    if layers:
        yield figures([(index, layer) for layer in layers], view.report.conversions)
