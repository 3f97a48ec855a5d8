"""`textDocument/codeLens`: starts a run, sums up each conversion, and names each class's worst layer."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate

from lsprotocol import types

from qdqlint.printable import printable
from qdqlint.report import Layer
from qdqlint.report.figures import EXACT_DB
from qdqlint.rules import low_sqnr
from qdqlint.rules.summary import loss_name
from qdqlint.rules.wording import age, counted, decibels, percent, seconds_until_next_age
from qdqlint.server import commands
from qdqlint.server.layer_labels import SIGN, mark, warning_of
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.diagnostics.diagnosis import grouped
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.settings import SettingsError
from qdqlint.source.entry_points import conversion_lines
from qdqlint.source.text import Source

_Lens = tuple[int, types.Command]
_LONGEST_SUMMARY = 100
_RUN_IS_DUE = "Changed since the run that failed · a run is due"


def code_lenses(ls: Server, params: types.CodeLensParams) -> list[types.CodeLens]:
    path, source = ls.documents.find(params.text_document.uri)
    if not source:
        return []
    scripts = [script for script in ls.scripts.using(path) if script.session.record]
    found = [lens for script in scripts for lens in _of_conversions(ls, script, path)]
    if not found:
        found = list(_without_results(ls, path, source))
    for script in scripts:
        origin = f"{script.name}: " * (len(scripts) > 1)
        found += [*_of_classes(ls, script, path, origin), *_of_outlines(ls, script, path)]
    return [
        types.CodeLens(ls.documents.range(source, source.line_span(line)), command) for line, command in found
    ]


def _command(title: str, name: str, *arguments: object) -> types.Command:
    title = printable(title).replace("$(", "\\$(")  # VS Code would draw an icon.
    return types.Command(title, name, arguments=list(arguments))


def _without_results(server: Server, path: str, source: Source) -> Iterator[_Lens]:
    """For a file with no measured convert call. That of another script's helper is not for running."""
    scripts, lines = server.scripts.using(path), list(conversion_lines(source))
    if any(each.path == path and each.run_is_due for each in scripts):
        yield from ((line, start) for line in lines or [1] for start in _starts(server, path, _RUN_IS_DUE))
    elif any(each.path == path for each in scripts) or not any(each.session.record for each in scripts):
        yield from (
            (line, start) for line in lines for start in _starts(server, path, "Analyze with qdqlint")
        )


def _starts(server: Server, path: str, title: str) -> list[types.Command]:
    uri = server.documents.uri(path)
    try:
        profiles = server.scripts.load_settings(path).profiles_of(path)
    except SettingsError:
        profiles = []  # The command will name the mistake.
    others = [_command(f"Run as {name}", commands.ANALYZE, uri, name) for name in profiles]
    return [_command(title, commands.ANALYZE, uri), *others]


def _of_conversions(server: Server, script: Script, path: str) -> Iterator[_Lens]:
    record, uri, settings = script.session.record, server.documents.uri(script.path), script.session.settings
    assert record
    lines: set[int] = set()
    for index, conversion in enumerate(record.report.conversions):
        if line := script.view.line_of(conversion.location, path):
            lines.add(line)
            summary = _summary(script.view, index)
            earlier, now = next(iter(record.earlier_sqnr_db[index:]), None), conversion.output.sqnr_db
            summary += _change(earlier, now)
            state = f"stale: {script.staleness}" if script.staleness else _age(server, record.created_at)
            which = f"#{conversion.occurrence} " * any(
                each.occurrence > 1 and each.location == conversion.location
                for each in record.report.conversions
            )
            yield line, _command(f"{which}{summary} · {state}", commands.REPORT, uri)
    for line in sorted(lines):
        profile = f" as {settings.profile}" * bool(settings.profile)
        yield line, _command(_RUN_IS_DUE if script.run_is_due else f"Re-run{profile}", commands.ANALYZE, uri)
        for name in settings.profiles_of(script.path):
            if name != settings.profile:
                yield line, _command(f"Run as {name}", commands.ANALYZE, uri, name)
        yield line, _command("Fix…", commands.FIX, uri)
        yield line, _command("Report", commands.REPORT, uri)


def _summary(view: DiagnosisView, index: int) -> str:
    """A low output speaks for its layers' low SQNR. Any other problem is named beside it."""
    output, *rest = view.diagnosis.headlines[index].split(" · ")
    sqnr_db = view.report.conversions[index].output.sqnr_db
    is_low = sqnr_db is not None and sqnr_db < view.diagnosis.settings.sqnr_threshold_db
    problem = view.mistake_of_model(index) or view.problem_of_model(index)
    if not problem or (is_low and problem.code == low_sqnr.CODE):
        return _fitted(output, rest)
    return _fitted(f"{output} · {SIGN} {problem.code}", rest)


def _fitted(start: str, parts: Sequence[str]) -> str:
    """A lens does not wrap, and "stale" and the buttons follow it. The hover has the parts that are cut."""
    longer = accumulate(parts, "{} · {}".format, initial=start)
    return max((text for text in longer if len(text) <= _LONGEST_SUMMARY), key=len, default=start)


def _age(server: Server, created_at: float) -> str:
    seconds = time.time() - created_at
    server.lens_refresh.request_within(seconds_until_next_age(seconds))
    return age(seconds)


def _change(earlier_db: float | None, now_db: float | None) -> str:
    """An SQNR at either end of its range stands for an identical or a NaN output, and is no figure."""
    if earlier_db is None or now_db is None or max(abs(earlier_db), abs(now_db)) >= EXACT_DB:
        return ""
    return f" · {now_db - earlier_db:+.1f} dB since the last run" * (abs(now_db - earlier_db) >= 0.05)


def _of_classes(server: Server, script: Script, path: str, origin: str) -> Iterator[_Lens]:
    view, diagnosis = script.view, script.view.diagnosis
    classes = grouped(view.on_lines(diagnosis.modules_by_class, path, range(1, sys.maxsize)))
    for line, groups in sorted(classes.items()):
        worst_of_each = (view.worst_of(diagnosis.layers_within(*each)) for each in groups)
        index, worst = view.worst_of(diagnosis.worst_first(worst_of_each))
        place = view.move(worst.definition) if worst.definition else None
        if place and (verdict := _verdict(view, index, worst)):
            title = f"{origin}worst layer: {worst.fqn} {verdict}" + " · stale" * bool(script.staleness)
            yield line, _command(title, commands.REVEAL, server.documents.uri(place.path), place.line)


def _verdict(view: DiagnosisView, index: int, layer: Layer) -> str | None:
    problem, loss = view.problem_of_layer(index, layer), loss_name(view.report.conversions[index])
    if problem and (problem.brief or layer.impact is None or layer.own_sqnr_db is None):
        return f"({warning_of(problem, layer)})"
    if layer.impact is None:
        return None
    figures = f"({decibels(layer.own_sqnr_db)}, {percent(layer.impact)} of the {loss})"
    return figures + mark(view.mistake_of_model(index) or problem)


def _of_outlines(server: Server, script: Script, path: str) -> Iterator[_Lens]:
    for outline in script.view.diagnosis.outlines.values():
        conversion = script.view.report.conversions[index := outline.conversion_index]
        built = next(module.definition for module in conversion.tree if module.from_library)
        if line := script.view.line_of(built, path):
            title = f"Outline of {conversion.model} ({counted(len(conversion.layers), 'layer')})"
            yield line, _command(title, commands.OUTLINE, server.documents.uri(script.path), index)
