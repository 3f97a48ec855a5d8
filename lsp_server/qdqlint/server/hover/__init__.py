"""`textDocument/hover`: the verdict, the cause and the best fix of a line, and below those its figures."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from lsprotocol import types

from qdqlint.rules import script_error
from qdqlint.rules.finding import Finding
from qdqlint.rules.summary import describe_inputs
from qdqlint.rules.wording import age
from qdqlint.server.hover import problems
from qdqlint.server.hover.subjects import Subject, subjects_on
from qdqlint.server.markup import Block, Note, Paragraph, content_of
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.source.text import Position


def hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    (path, source), line = ls.documents.find(params.text_document.uri), params.position.line + 1
    cursor = ls.documents.from_lsp(source, params.position) if source and _shows_diagnostics(ls) else None
    if not (sections := [x for each in ls.scripts.using(path) if (x := _section(each, path, line, cursor))]):
        return None
    span = ls.documents.range(source, source.line_span(line)) if source else None
    return types.Hover(content_of(sections, ls.client_has("text_document.hover.content_format")), span)


def _shows_diagnostics(server: Server) -> bool:
    """Whether the client puts the diagnostics at the cursor above our text. LSP has no way to say so."""
    return server.client_opts_for("diagnosticsInHover")


def _section(script: Script, path: str, line: int, cursor: Position | None) -> list[Block]:
    if not (record := script.session.record):
        return []
    subjects = subjects_on(script, path, line)
    # A fix for the whole model may also be that of a finding here, and is shown once.
    blocks = list(dict.fromkeys(_answer(script, subjects, path, line, cursor)))
    blocks += (block for subject in subjects for block in subject.details)
    if not blocks:
        return []
    origin = f"{script.name}, {age(time.time() - record.created_at)}"
    if len(record.report.conversions) == 1:
        origin += f"; {describe_inputs(record.report.conversions[0].inputs)}"
    stale = [Paragraph(lead=f"Stale: {script.staleness}.")] if script.staleness else []
    return [*stale, *blocks, Note(origin)]


def _answer(
    script: Script, subjects: Sequence[Subject], path: str, line: int, cursor: Position | None
) -> Iterator[Block]:
    """What is wrong and what to do. The diagnostics at `cursor` are on the screen already."""
    view, lines = script.view, range(line, line + 1)
    here = [each for each in view.diagnostics_on(path, lines) if each.code != script_error.CODE]
    here.sort(key=lambda each: each.findings[0].rank())
    models = view.conversions_on(path, lines)

    def explained(diagnostic: Diagnostic) -> Iterator[Block]:
        span, finding = diagnostic.span, diagnostic.findings[0]
        if not (cursor and finding.severity != "hint" and span.start <= cursor <= span.end):
            yield from problems.verdict(finding, diagnostic.message)
        yield from problems.remedy(script, finding)

    def from_elsewhere(finding: Finding | None) -> Iterator[Block]:
        if finding and not _is_among(finding, here):
            place = problems.place_of(finding, view)
            yield from problems.verdict(finding, finding.message, place)
            if not (models and problems.is_about_the_loss(finding)):
                yield from problems.remedy(script, finding, place)

    for index in (each.conversion_index for each in subjects if each.conversion_index is not None):
        yield from from_elsewhere(view.mistake_of_model(index))
    for diagnostic in (each for each in here if each.findings[0].is_serious):
        yield from explained(diagnostic)
    for subject in subjects:
        yield from subject.summary
        yield from from_elsewhere(subject.problem)
    for index in models:
        yield from problems.model_fixes(script, index)
    for diagnostic in (each for each in here if not each.findings[0].is_serious):
        yield from explained(diagnostic)


def _is_among(finding: Finding, diagnostics: Sequence[Diagnostic]) -> bool:
    return any(finding is other for each in diagnostics for other in each.findings)
