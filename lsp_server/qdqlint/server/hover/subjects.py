"""What a line is about: layers, a class, an entry of the config, a conversion or a lowering."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qdqlint.report import Conversion, Layer, Lowering
from qdqlint.rules import lowering_tables
from qdqlint.rules.finding import Finding, place_of
from qdqlint.rules.summary import breakdown, loss_name, precision
from qdqlint.rules.wording import capitalized, counted, decibels, listed, percent, size
from qdqlint.server.hover.layer_tables import MOST_ROWS, details, figures
from qdqlint.server.markup import Block, Paragraph, Table
from qdqlint.server.scripts import Script
from qdqlint.session.diagnostics.diagnosis import IndexedLayer
from qdqlint.session.diagnostics.view import DiagnosisView

_EXECUTORCH_STAGES = ("edge", "lowered", "serialized")


@dataclass(frozen=True)
class Subject:
    """Its `summary` goes above the fixes, and its `details` below them."""

    conversion_index: int | None
    summary: Sequence[Block]
    details: Sequence[Block] = ()
    problem: Finding | None = None
    """Its worst error or warning, which may be on another line."""


def subjects_on(script: Script, path: str, line: int) -> list[Subject]:
    view = script.view
    return [
        *(
            list(_layers(script, path, line))
            or list(_lowerings(view, path, line))
            or list(_containers(view, path, line))
            or list(_overrides(view, path, line))
        ),
        *_conversions(view, path, line),
    ]


def _layers(script: Script, path: str, line: int) -> Iterator[Subject]:
    view = script.view
    if not (layers := view.layers_on(path, line)):
        return
    index, worst = view.worst_of(layers)
    problem = view.problem_of_layer(index, worst)
    conversion = view.report.conversions[index]
    is_flagged = (index, worst.fqn) in view.diagnosis.flagged_layers
    has_verdict = problem or (is_flagged and view.line_of(place_of(worst, conversion), path) == line)
    tables = [*figures(layers, view.report.conversions), *details(script, index, worst)]
    yield Subject(index, [] if has_verdict else [_without_a_problem(worst, conversion)], tables, problem)


def _without_a_problem(layer: Layer, conversion: Conversion) -> Paragraph:
    parts = [precision(layer)]
    if layer.own_sqnr_db is not None:
        is_finite = not (layer.local and layer.local.is_non_finite)
        figure = decibels(layer.own_sqnr_db) if is_finite else "NaN or inf"
        parts.append(figure + " in its weight" * (layer.local is None))
    if layer.impact is not None and layer.own_sqnr_db is not None:
        parts.append(f"{percent(layer.impact)} of the {loss_name(conversion)}")
    return Paragraph(f"{', '.join(parts)}. It has no warning.", layer.fqn)


def _conversions(view: DiagnosisView, path: str, line: int) -> Iterator[Subject]:
    for index, conversion in enumerate(view.report.conversions):
        if view.line_of(conversion.location, path) == line:
            texts = [f"{capitalized(label)}: {text}" for label, text in breakdown(conversion)]
            summary = Paragraph(view.diagnosis.headlines[index], conversion.name)
            rest = [Paragraph(text) for text in (*texts, *conversion.notes)]
            yield Subject(index, [summary], rest, view.problem_of_model(index))


def _lowerings(view: DiagnosisView, path: str, line: int) -> Iterator[Subject]:
    for lowering in view.report.lowerings:
        places = [stage.location for stage in lowering.stages if stage.name in _EXECUTORCH_STAGES]
        if any(view.line_of(place, path) == line for place in (lowering.location, *places)):
            problem = None if lowering.run is None else view.problem_of_model(lowering.run)
            summary = Paragraph(", ".join(lowering_tables.headline(lowering)), lowering.name)
            yield Subject(lowering.run, [summary], list(_stages(lowering)), problem)


def _stages(lowering: Lowering) -> Iterator[Block]:
    yield from map(Paragraph, lowering_tables.notes(lowering))
    tables = lowering_tables.tables(lowering)
    for each in tables:
        cut = f"({MOST_ROWS} of {len(each.rows)} rows)" * (len(each.rows) > MOST_ROWS)
        yield Paragraph(cut, each.title, " ")
        yield Table(each.header, each.rows[:MOST_ROWS], each.text_columns)
    if any(len(each.rows) > MOST_ROWS for each in tables):
        yield Paragraph("The report has every row.")


def _containers(view: DiagnosisView, path: str, line: int) -> Iterator[Subject]:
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
            yield _group(title, ": ", view, index, layers)


def _overrides(view: DiagnosisView, path: str, line: int) -> Iterator[Subject]:
    for index, conversion in enumerate(view.report.conversions):
        for override in conversion.overrides:
            if override.scope != "filter" and view.line_of(override.location, path) == line:
                is_global = override.scope == "global"
                name = "The global config" if is_global else f"The rule for {override.pattern}"
                taken = [(index, x) for each in override.taken if (x := view.diagnosis.layer(index, each))]
                verb = " excludes " if override.excludes else " took "
                yield _group(name, verb, view, index, view.diagnosis.worst_first(taken))


def _group(title: str, verb: str, view: DiagnosisView, index: int, layers: Sequence[IndexedLayer]) -> Subject:
    parts = [counted(len(layers), "layer")]
    if not layers:
        return Subject(index, [Paragraph(parts[0], title, verb)])
    parts.append(f"{sum(layer.quantized for _, layer in layers)} quantized")
    parts.append(size(sum(layer.weight_bytes for _, layer in layers)))
    if shares := [layer.impact for _, layer in layers if layer.impact is not None]:
        parts.append(f"{percent(sum(shares))} of the {loss_name(view.report.conversions[index])}")
    problem = view.problem_of_layer(*view.worst_of(layers))
    summary = Paragraph(", ".join(parts), title, verb)
    return Subject(index, [summary], list(figures(layers, view.report.conversions)), problem)
