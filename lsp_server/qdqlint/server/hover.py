"""`textDocument/hover`: the layers of a line, a class or an override, and a convert or a lowering call."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from lsprotocol import types

from qdqlint.fixes.estimates import ranked_candidates
from qdqlint.report import Conversion, Layer, Lowering, QParams
from qdqlint.report.layer import FLOAT
from qdqlint.rules.lowering_tables import headline, notes, tables
from qdqlint.rules.summary import breakdown, by_impact, describe_inputs, figures_header, figures_of, loss_name
from qdqlint.rules.wording import age, capitalized, counted, decibels, listed, number, percent, size
from qdqlint.server.markdown import code_block, escaped, table
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import Offer

_MOST_ROWS = 8
_EXECUTORCH_STAGES = ("edge", "lowered", "serialized")


def hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    (path, source), line = ls.documents.find(params.text_document.uri), params.position.line + 1
    sections = [_section(script, path, line) for script in ls.scripts.using(path)]
    if not (text := "\n\n---\n\n".join(filter(None, sections))):
        return None
    span = ls.documents.range(source, source.line_span(line)) if source else None
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), span)


def _section(script: Script, path: str, line: int) -> str:
    view, record = script.view, script.session.record
    blocks = (
        list(_of_layers(script, path, line))
        or list(_of_lowerings(view, path, line))
        or list(_of_containers(view, path, line))
        or list(_of_overrides(view, path, line))
    )
    blocks += _of_conversions(view, path, line)
    blocks += _of_model_fixes(script, path, line)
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
    yield _figures(layers, script.view.report.conversions)
    yield from _details(worst)
    is_flagged = (index, worst.fqn) in script.view.diagnosis.flagged_layers
    for offer in script.offers.for_layer(index, worst)[:1] if is_flagged else ():
        if offer.obstacle or not offer.is_minor:
            yield from _fix("Fix", offer)


def _of_model_fixes(script: Script, path: str, line: int) -> Iterator[str]:
    for index in script.view.conversions_on(path, range(line, line + 1)):
        offers = script.offers.for_model(index)
        labelled = {"Best fix": offers.best, "With repairs": script.offers.with_repairs(index)}
        for label, offer in (*labelled.items(), ("Next step up", offers.step_up)):
            yield from _fix(label, offer) if offer else ()


def _fix(label: str, offer: Offer) -> Iterator[str]:
    by_hand = f": this has to be done by hand, since {offer.obstacle}." if offer.obstacle else ""
    yield f"**{label}**: {escaped(offer.title + by_hand)}"
    if offer.obstacle:
        yield code_block(offer.obstacle.snippet)


def _of_conversions(view: DiagnosisView, path: str, line: int) -> Iterator[str]:
    for conversion, figures in zip(view.report.conversions, view.diagnosis.headlines, strict=True):
        if view.line_of(conversion.location, path) == line:
            yield f"**{escaped(conversion.name)}**: {escaped(figures)}"
            yield from (escaped(f"{capitalized(label)}: {text}") for label, text in breakdown(conversion))
            yield from map(escaped, conversion.notes)


def _of_lowerings(view: DiagnosisView, path: str, line: int) -> Iterator[str]:
    for lowering in view.report.lowerings:
        places = [stage.location for stage in lowering.stages if stage.name in _EXECUTORCH_STAGES]
        if any(view.line_of(place, path) == line for place in (lowering.location, *places)):
            yield from _stages(lowering)


def _stages(lowering: Lowering) -> Iterator[str]:
    figures = escaped(", ".join(headline(lowering)))
    yield f"**{escaped(lowering.name)}**" + f": {figures}" * bool(figures)
    yield from map(escaped, notes(lowering))
    found = tables(lowering)
    for each in found:
        cut = f" ({_MOST_ROWS} of {len(each.rows)} rows)" * (len(each.rows) > _MOST_ROWS)
        yield f"**{escaped(each.title)}**{cut}"
        rows = ([escaped(cell) for cell in row] for row in each.rows[:_MOST_ROWS])
        yield table([escaped(heading) for heading in each.header], rows, each.text_columns)
    if any(len(each.rows) > _MOST_ROWS for each in found):
        yield "The report and `qdqlint inspect` have every row."


def _of_containers(view: DiagnosisView, path: str, line: int) -> Iterator[str]:
    if outline := view.diagnosis.outlines.get(path):
        name = outline.names.get(line)
        built = {} if name is None else {outline.conversion_index: [name]}
    else:
        built = dict(view.on_line(view.diagnosis.modules_by_class, path, line))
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
        parts.append(f"{percent(sum(shares))} of the {loss_name(view.report.conversions[index])}")
    yield f"{title} {escaped(', '.join(parts))}"
    if layers:
        yield _figures([(index, layer) for layer in layers], view.report.conversions)


def _figures(layers: Sequence[tuple[int, Layer]], conversions: Sequence[Conversion]) -> str:
    rows = []
    for index, layer in layers[:_MOST_ROWS]:
        name = layer.fqn + f" ({conversions[index].name})" * (len(conversions) > 1)
        rows.append([escaped(cell) for cell in (name, *figures_of(layer))])
    rest = f"\n\nand {len(layers) - _MOST_ROWS:,} more with less impact" * (len(layers) > _MOST_ROWS)
    header = figures_header(conversions[index] for index, _ in layers[:_MOST_ROWS])
    return table(header, rows, text_columns=2) + rest


def _details(layer: Layer) -> Iterator[str]:
    yield f"**{escaped(layer.fqn)}** · {escaped(' + '.join((layer.op, *layer.fused)))}"
    if layer.candidates:
        yield _candidates(layer)
    tensors = [("input", each) for each in layer.input_qparams]
    others = [("weight", layer.weight_qparams), ("output", layer.output_qparams)]
    tensors += [(role, each) for role, each in others if each]
    if tensors:
        rows = [(role, escaped(each.label), _scale(each), _zero_point(each)) for role, each in tensors]
        yield table(("tensor", "dtype", "scale", "zero point"), rows, text_columns=2)


def _scale(qparams: QParams) -> str:
    if qparams.scale is None:
        return "at run time" if qparams.dynamic else "–"
    bounds = dict.fromkeys(number(each) for each in (qparams.scale_min, qparams.scale) if each is not None)
    return " … ".join(bounds)


def _zero_point(qparams: QParams) -> str:
    return "–" if qparams.zero_point is None else str(qparams.zero_point)


def _candidates(layer: Layer) -> str:
    ranked = ranked_candidates(layer)
    best = next((each for each in ranked if each.key != FLOAT), None)
    has_loss = any(each.loss is not None for each in ranked)
    has_kl = any(each.output_kl is not None for each in ranked)
    rows = [
        (
            f"**{escaped(each.name)}** ★ best" if each is best else escaped(each.name),
            "exact" if each.key == FLOAT else decibels(each.local_sqnr_db),
            decibels(each.output_sqnr_db),
            *["–" if each.output_kl is None else number(each.output_kl)] * has_kl,
            size(each.weight_bytes - layer.weight_bytes, signed=True),
            *[number(each.loss or 0.0)] * has_loss,
        )
        for each in ranked
    ]
    estimates = "output (estimate)", *["KL (estimate)"] * has_kl
    local = "local SQNR" + " (estimate)" * (not all(each.local_is_exact for each in ranked))
    return table(("candidate", local, *estimates, "size", *["loss"] * has_loss), rows)
