"""`--format text`: each diagnostic over its source line, then a line about each conversion."""

from __future__ import annotations

import os
import time
from collections import Counter

from qdqlint.cli.formats.styled import Console, Text, cell_len
from qdqlint.printable import printable
from qdqlint.rules import lowering_tables
from qdqlint.rules.summary import describe_inputs, headline
from qdqlint.rules.wording import age, counted
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offers import Offers

_STYLES = {"error": "bold red", "warning": "bold yellow", "information": "bold blue", "hint": "bold cyan"}
_MORE_LAYERS = 4
_ABOUT_FIXES = "`--verify-fixes` measures every fix, and `qdqlint fix` writes those that reach a target."


def show(view: DiagnosisView, offers: Offers, cached_at: float | None) -> None:
    console = Console()
    for diagnostic in view.diagnostics:
        console.print(_block(diagnostic, view, offers))
    for index, conversion in enumerate(view.report.conversions):
        figures = f"{', '.join(headline(conversion))}; {describe_inputs(conversion.inputs)}"
        console.print(_summary(conversion.name, figures, [*conversion.notes, *_no_single_cause(view, index)]))
    for lowering in view.report.lowerings:
        figures = ", ".join(lowering_tables.headline(lowering))
        console.print(_summary(lowering.name, figures, lowering_tables.notes(lowering)))
    shown = (offer for each in view.diagnostics for offer in offers.for_diagnostic(each))
    if any(offer.is_pending and offer.estimate for offer in shown):
        console.print(Text(_ABOUT_FIXES))
    counts = Counter(each.severity for each in view.diagnostics)
    found = [counted(counts[severity], severity) for severity in ("error", "warning") if counts[severity]]
    origin = "" if cached_at is None else f" (cached {age(time.time() - cached_at)})"
    console.print(Text(f"Found {' and '.join(found)}{origin}." if found else f"No warnings{origin}."))


def _summary(name: str, figures: str, notes: list[str]) -> Text:
    text = Text(name, "bold").append(f": {figures}" * bool(figures))
    for note in notes:
        text.end_line().append(f"  note: {note}")
    return text


def _no_single_cause(view: DiagnosisView, index: int) -> list[str]:
    threshold_db = view.diagnosis.settings.sqnr_threshold_db
    output_db = view.report.conversions[index].output.sqnr_db
    is_explained = any(
        each.run == index and each.severity in ("warning", "error") for each in view.diagnosis.findings
    )
    if output_db is None or output_db >= threshold_db or is_explained:
        return []
    return [f"The output is under {threshold_db:g} dB, but no single layer is to blame. Try `qdqlint fix`."]


def _block(diagnostic: Diagnostic, view: DiagnosisView, offers: Offers) -> Text:
    span, style = diagnostic.span, _STYLES[diagnostic.severity]
    text = Text(f"{_shortest(diagnostic.path)}:{diagnostic.line}:{span.start.column + 1}: ", "bold")
    text.append(f"{diagnostic.severity}[{diagnostic.code}] ", style).append(diagnostic.message).end_line()
    gutter = " " * (max(3, len(str(diagnostic.line))) + 1)
    if source := view.source(diagnostic.path):
        line = source.line(diagnostic.line)
        start, end = (cell_len(_shown(line[: each.column])) for each in (span.start, span.end))
        text.append(f"{gutter}|", "dim").end_line()
        text.append(f"{diagnostic.line:>{len(gutter) - 1}} | ", "dim").append(_shown(line)).end_line()
        text.append(f"{gutter}| ", "dim").append(" " * start + "^" * max(1, end - start), style).end_line()
    for label, note, *code in _notes(diagnostic, offers):
        text.append(f"{gutter}= ", "dim").append(f"{label}: ", "bold").append(note).end_line()
        for line in code:
            text.append(f"{gutter}  {_shown(line)}").end_line()
    return text


def _shown(code: str) -> str:
    return printable(code.replace("\f", "").expandtabs(4))


def _notes(diagnostic: Diagnostic, offers: Offers) -> list[tuple[str, ...]]:
    """Each is a label, a remark, and lines of code."""
    worst, *others = diagnostic.findings
    notes: list[tuple[str, ...]] = [("cause", worst.cause.text)] if worst.cause else []
    found = offers.for_diagnostic(diagnostic)
    for offer in found[:1]:
        more = f"; {counted(len(found) - 1, 'other fix', 'other fixes')}" * (len(found) > 1)
        notes.append(("fix", offer.title + more))
        if offer.not_measured:
            notes.append(("not measured", offer.not_measured))
        if offer.obstacle:
            notes.append(("by hand", str(offer.obstacle), *offer.obstacle.snippet.splitlines()))
    alike = [each for each in others if each.severity == worst.severity and each.cause]
    for other in alike[:_MORE_LAYERS]:
        notes.append(("also", f"{other.message}; {other.cause.text if other.cause else ''}"))
    if len(alike) > _MORE_LAYERS:
        notes.append(("also", f"and {len(alike) - _MORE_LAYERS:,} more"))
    return notes


def _shortest(path: str) -> str:
    inside = path.startswith(os.path.join(os.path.realpath(os.getcwd()), ""))
    return os.path.relpath(path, os.path.realpath(os.getcwd())) if inside else path
