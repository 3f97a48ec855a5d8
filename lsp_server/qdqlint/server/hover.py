"""`textDocument/hover`: the layers of a line, a class or a rule, and the stages of a lowering call."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence

from lsprotocol import types

from qdqlint.report import Layer
from qdqlint.rules.summary import describe_inputs
from qdqlint.rules.wording import age, counted, listed, percent, size
from qdqlint.server.layer_tables import details, figures
from qdqlint.server.lowering_hover import of_lowerings
from qdqlint.server.markdown import code_block, escaped
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.uris import path_of
from qdqlint.session.view import View


def register(server: Server) -> None:
    server.feature(types.TEXT_DOCUMENT_HOVER)(hover)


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
        or list(_of_rules(view, path, line))
    )
    if not blocks or not record:
        return ""
    origin = f"{os.path.basename(script.path)}, {age(time.time() - record.created_at)}"
    if len(record.report.conversions) == 1:
        origin += f"; {describe_inputs(record.report.conversions[0].inputs)}"
    stale = [f"**Stale: {escaped(script.staleness)}.**"] if script.staleness else []
    return "\n\n".join([*stale, *blocks, f"*{escaped(origin)}*"])


def _of_layers(script: Script, path: str, line: int) -> Iterator[str]:
    if not (layers := script.view.layers_on(path, line)):
        return
    run, worst = layers[0]
    yield figures(layers, script.view.report.conversions)
    yield from details(worst)
    is_flagged = (run, worst.fqn) in script.view.diagnosis.findings_by_layer
    for offer in script.offers.for_layer(run, worst)[:1] if is_flagged else ():
        if offer.obstacle:
            yield escaped(f"{offer.title}: this has to be done by hand, since {offer.obstacle}.")
            yield code_block(offer.obstacle.snippet)


def _of_containers(view: View, path: str, line: int) -> Iterator[str]:
    if outline := view.diagnosis.outlines.get(path):
        name = outline.name_on(line)
        built = {} if name is None else {outline.run: [name]}
    else:
        built = {each.run: each.names for each in view.on_line(view.diagnosis.instances_by_class, path, line)}
        for run, names in view.on_line(view.diagnosis.modules_by_definition, path, line):
            built[run] = built.get(run, []) + names
    for run, names in built.items():
        if layers := view.diagnosis.layers_within(run, names):
            title = listed([name or view.report.conversions[run].model for name in names])
            yield from _summed_up(f"**{escaped(title)}**:", view, run, layers)


def _of_rules(view: View, path: str, line: int) -> Iterator[str]:
    for index, run in enumerate(view.report.conversions):
        for rule in run.overrides:
            if rule.scope != "filter" and view.line_of(rule.location, path) == line:
                name = "The global config" if rule.scope == "global" else f"The rule for {rule.pattern}"
                taken = [layer for each in rule.taken if (layer := view.diagnosis.layer(index, each))]
                taken.sort(key=lambda layer: -(layer.impact or 0.0))
                yield from _summed_up(
                    f"**{escaped(name)}** {'excludes' if rule.excludes else 'took'}", view, index, taken
                )


def _summed_up(title: str, view: View, run: int, layers: Sequence[Layer]) -> Iterator[str]:
    parts = [counted(len(layers), "layer")]
    if layers:
        parts += [
            f"{sum(layer.quantized for layer in layers)} quantized",
            size(sum(each.weight_bytes for each in layers)),
        ]
    if shares := [layer.impact for layer in layers if layer.impact is not None]:
        parts.append(f"{percent(sum(shares))} of the output error")
    yield f"{title} {escaped(', '.join(parts))}"
    if layers:
        yield figures([(run, layer) for layer in layers], view.report.conversions)
