"""`--format text`: each diagnostic over its source line, then each conversion and its best fix."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from qdqlint.cli.fix_command import FixCommand
from qdqlint.fixes.estimates import WORTH_SHOWING_DB
from qdqlint.fixes.poor_figures import is_poor, poor_figure
from qdqlint.printable import printable
from qdqlint.report import Conversion
from qdqlint.report.output_state import state_of
from qdqlint.rules import lowering_tables
from qdqlint.rules.summary import (
    breakdown,
    describe_comparison,
    figures_header,
    figures_of,
    headline,
    is_all_float,
)
from qdqlint.rules.wording import age, counted, listed, size
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.fixing.offers import Offers

_STYLES = {"error": "bold red", "warning": "bold yellow", "information": "bold blue", "hint": "bold cyan"}
_MORE_LAYERS = 4
_TEXT_COLUMNS = 3
_ABOUT_FIXES = "`--verify-fixes` replaces each estimate by a measurement."
_TERMINAL_SWITCHES = ("FORCE_COLOR", "TTY_COMPATIBLE")

_Line = list[tuple[str, str]]
"""Pieces of text, each with its style. Whatever they hold is printed on one line."""


def show(
    view: DiagnosisView,
    offers: Offers,
    command: FixCommand,
    cached_at: float | None,
    all_layers: bool = False,
) -> None:
    styled = _lines(view, offers, command, cached_at, all_layers)
    lines = ([(printable(text), style) for text, style in line] for line in styled)
    if sys.stdout.isatty() or any(name in os.environ for name in _TERMINAL_SWITCHES):
        # Importing rich takes a sixth of a `check` from the cache, so only a terminal gets it.
        from rich.console import Console
        from rich.text import Text

        Console(soft_wrap=True, highlight=False).print(
            Text("\n").join(Text.assemble(*each) for each in lines)
        )
    else:
        print("\n".join("".join(text for text, _ in line) for line in lines))


def _lines(
    view: DiagnosisView, offers: Offers, command: FixCommand, cached_at: float | None, all_layers: bool
) -> Iterator[_Line]:
    for diagnostic in view.diagnostics:
        yield from _block(diagnostic, view, offers)
    for index, conversion in enumerate(view.report.conversions):
        figures = f"{', '.join(headline(conversion))}; {describe_comparison(conversion)}"
        notes = [*conversion.notes, *_no_single_cause(view, index), *_limit_to_repairs(view, conversion)]
        yield from _summary(conversion.name, figures, notes, breakdown(conversion))
        if all_layers and conversion.layers:
            yield from ([], *_layer_table(conversion), [])
    for lowering in view.report.lowerings:
        figures = ", ".join(lowering_tables.headline(lowering))
        yield from _summary(lowering.name, figures, lowering_tables.notes(lowering))
    shown = (offer for each in view.diagnostics for offer in offers.for_diagnostic(each))
    for_models = (x for index in range(len(view.report.conversions)) for x in offers.all_for_model(index))
    if any(offer.is_pending and offer.estimate for offer in chain(for_models, shown)):
        yield [(_ABOUT_FIXES, "")]
    yield from _model_fixes(view, offers, command)
    counts = Counter(each.severity for each in view.diagnostics)
    found = [counted(counts[severity], severity) for severity in ("error", "warning") if counts[severity]]
    origin = "" if cached_at is None else f" (cached {age(time.time() - cached_at)})"
    verdict = f"Found {' and '.join(found)}" if found else f"No warnings{_reservation(view)}"
    yield [(f"{verdict}{origin}.", "")]


def _model_fixes(view: DiagnosisView, offers: Offers, command: FixCommand) -> Iterator[_Line]:
    for index, conversion in enumerate(view.report.conversions):
        found = offers.for_model(index)
        if found.best:
            yield from _model_fix("Best fix", found.best, command.at_this_size())
        if repaired := offers.with_repairs(index):
            yield from _model_fix("With repairs", repaired, None if found.best else command.at_this_size())
        if found.step_up:
            label = f"Next step up, to {size(found.step_up_bytes)}"
            yield from _model_fix(label, found.step_up, command.up_to(found.step_up_bytes, conversion))


def _model_fix(label: str, offer: Offer, command: str | None) -> Iterator[_Line]:
    yield [(f"{label}: ", "bold green"), (offer.title, "")]
    apply = [("to write it, or one that measures better", command)] if command and offer.edits else []
    for name, note, *code in (*_caveats(offer), *apply):
        yield [(f"  {name}: {note}", "")]
        yield from ([(f"    {_shown(line)}", "")] for line in code)


def _caveats(offer: Offer) -> Iterator[tuple[str, ...]]:
    if offer.not_measured:
        yield "not measured", offer.not_measured
    if offer.obstacle:
        yield "by hand", str(offer.obstacle), *offer.obstacle.snippet.splitlines()


def _reservation(view: DiagnosisView) -> str:
    """Why the lack of warnings does not show that the models are well quantized."""
    doubts, threshold_db = [], view.diagnosis.settings.sqnr_threshold_db
    for conversion in view.report.conversions:
        state = state_of(conversion.output)
        if state in ("not-finite", "not-measured"):
            what = "is NaN or inf" if state == "not-finite" else "was not measured"
            doubts.append(f"the output of {conversion.name} {what}")
        elif state == "identical" and is_all_float(conversion):
            doubts.append(f"nothing was quantized in {conversion.name}")
        elif found := poor_figure(conversion, threshold_db):
            doubts.append(f"the {found.figure} of {conversion.name} is {found.bound}")
    return f", but {listed(doubts)}" * bool(doubts)


def _summary(
    name: str, figures: str, notes: list[str], details: Sequence[tuple[str, str]] = ()
) -> Iterator[_Line]:
    yield [(name, "bold"), (f": {figures}" * bool(figures), "")]
    for label, text in (*details, *(("note", note) for note in notes)):
        yield [(f"  {label}: {text}", "")]


def _layer_table(conversion: Conversion) -> Iterator[_Line]:
    """In the model's order."""
    name, *figures = figures_header([conversion])
    rows = [(name, "op", *figures, "packed")]
    for layer in conversion.layers:
        packed = size(layer.weight_bytes) if layer.weight_bytes else "–"
        rows.append((printable(layer.fqn), printable(layer.op), *figures_of(layer), packed))
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        pairs = enumerate(zip(row, gaps, strict=True))
        cells = (cell + gap if column < _TEXT_COLUMNS else gap + cell for column, (cell, gap) in pairs)
        yield [("  ".join(cells), "dim" if row is rows[0] else "")]


def _no_single_cause(view: DiagnosisView, index: int) -> list[str]:
    threshold_db = view.diagnosis.settings.sqnr_threshold_db
    conversion = view.report.conversions[index]
    others = {layer.quantized_in for layer in conversion.layers}
    indices = {index, *(at for at, each in enumerate(view.report.conversions) if each.name in others)}
    is_explained = conversion.history.is_changed or any(
        each.conversion_index in indices and each.severity in ("warning", "error")
        for each in view.diagnosis.findings
    )
    if is_explained or not (found := poor_figure(conversion, threshold_db)):
        return []
    return [f"The {found.figure} is {found.bound}, but no single layer is to blame. Try `qdqlint fix`."]


def _limit_to_repairs(view: DiagnosisView, conversion: Conversion) -> list[str]:
    repairs, threshold_db = conversion.repairs, view.diagnosis.settings.sqnr_threshold_db
    if not (
        repairs.limit and state_of(conversion.output) == "measured" and is_poor(conversion, threshold_db)
    ):
        return []
    return [f"{'Most repairs' if repairs.possible else 'Repairs'} are not possible, since {repairs.limit}."]


def _block(diagnostic: Diagnostic, view: DiagnosisView, offers: Offers) -> Iterator[_Line]:
    span, style = diagnostic.span, _STYLES[diagnostic.severity]
    place = f"{_shortest(diagnostic.path)}:{diagnostic.line}:{span.start.column + 1}: "
    yield [(place, "bold"), (f"{diagnostic.severity}[{diagnostic.code}] ", style), (diagnostic.message, "")]
    gutter = " " * (max(3, len(str(diagnostic.line))) + 1)
    if source := view.source(diagnostic.path):
        line = source.line(diagnostic.line)
        start, end = (_width(_shown(line[: each.column])) for each in (span.start, span.end))
        yield [(f"{gutter}|", "dim")]
        yield [(f"{diagnostic.line:>{len(gutter) - 1}} | ", "dim"), (_shown(line), "")]
        yield [(f"{gutter}| ", "dim"), (" " * start + "^" * max(1, end - start), style)]
    for label, note, *code in _notes(diagnostic, offers):
        yield [(f"{gutter}= ", "dim"), (f"{label}: ", "bold"), (note, "")]
        yield from ([(f"{gutter}  {_shown(line)}", "")] for line in code)
    yield []


def _width(text: str) -> int:
    """In a terminal, where some characters take two columns."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _shown(code: str) -> str:
    return printable(code.replace("\f", "").expandtabs(4))


def _notes(diagnostic: Diagnostic, offers: Offers) -> list[tuple[str, ...]]:
    """Each is a label, a remark, and lines of code."""
    worst, *others = diagnostic.findings
    notes: list[tuple[str, ...]] = [("cause", worst.cause.text)] if worst.cause else []
    found = offers.for_diagnostic(diagnostic)
    if found and all(offer.is_minor for offer in found):
        notes.append(("fix", f"none for this layer gains {WORTH_SHOWING_DB:g} dB at the output"))
    elif found:
        more = f"; {counted(len(found) - 1, 'other fix', 'other fixes')}" * (len(found) > 1)
        notes += [("fix", found[0].title + more), *_caveats(found[0])]
    alike = [each for each in others if each.severity == worst.severity and each.cause]
    for other in alike[:_MORE_LAYERS]:
        notes.append(("also", f"{other.message}; {other.cause.text if other.cause else ''}"))
    if len(alike) > _MORE_LAYERS:
        notes.append(("also", f"and {len(alike) - _MORE_LAYERS:,} more"))
    return notes


def _shortest(path: str) -> str:
    here = os.path.realpath(os.getcwd())
    return os.path.relpath(path, here) if path.startswith(os.path.join(here, "")) else path
