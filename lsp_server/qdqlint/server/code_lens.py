"""`textDocument/codeLens`: starts a run, sums up each conversion, and names each class's worst layer."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

from lsprotocol import types

from qdqlint.printable import printable
from qdqlint.report.figures import EXACT_DB
from qdqlint.rules.summary import loss_name
from qdqlint.rules.wording import age, counted, decibels, percent
from qdqlint.server import commands
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.diagnostics.diagnosis import grouped, worst_first
from qdqlint.settings import SettingsError
from qdqlint.source.entry_points import conversion_lines

_Lens = tuple[int, types.Command]


def code_lenses(ls: Server, params: types.CodeLensParams) -> list[types.CodeLens]:
    path, source = ls.documents.find(params.text_document.uri)
    if not source:
        return []
    scripts = [script for script in ls.scripts.using(path) if script.session.record]
    found = [lens for script in scripts for lens in _of_conversions(ls, script, path)]
    if not found and not scripts:
        found = [(line, start) for line in conversion_lines(source) for start in _starts(ls, path)]
    for script in scripts:
        origin = f"{script.name}: " * (len(scripts) > 1)
        found += [*_of_classes(ls, script, path, origin), *_of_outlines(ls, script, path)]
    return [
        types.CodeLens(ls.documents.range(source, source.line_span(line)), command) for line, command in found
    ]


def _command(title: str, name: str, *arguments: object) -> types.Command:
    title = printable(title).replace("$(", "\\$(")  # VS Code would draw an icon.
    return types.Command(title, name, arguments=list(arguments))


def _starts(server: Server, path: str) -> list[types.Command]:
    uri = server.documents.uri(path)
    try:
        profiles = server.scripts.load_settings(path).profiles_of(path)
    except SettingsError:
        profiles = []  # The command will name the mistake.
    others = [_command(f"Run as {name}", commands.ANALYZE, uri, name) for name in profiles]
    return [_command("Analyze with qdqlint", commands.ANALYZE, uri), *others]


def _of_conversions(server: Server, script: Script, path: str) -> Iterator[_Lens]:
    record, uri, settings = script.session.record, server.documents.uri(script.path), script.session.settings
    assert record
    lines: set[int] = set()
    for index, conversion in enumerate(record.report.conversions):
        if line := script.view.line_of(conversion.location, path):
            lines.add(line)
            summary = script.view.diagnosis.headlines[index]
            earlier, now = next(iter(record.earlier_sqnr_db[index:]), None), conversion.output.sqnr_db
            summary += _change(earlier, now)
            state = f"stale: {script.staleness}" if script.staleness else age(time.time() - record.created_at)
            which = f"#{conversion.occurrence} " * any(
                each.occurrence > 1 and each.location == conversion.location
                for each in record.report.conversions
            )
            yield line, _command(f"{which}{summary} · {state}", commands.REPORT, uri)
    for line in sorted(lines):
        profile = f" as {settings.profile}" * bool(settings.profile)
        yield line, _command(f"Re-run{profile}", commands.ANALYZE, uri)
        for name in settings.profiles_of(script.path):
            if name != settings.profile:
                yield line, _command(f"Run as {name}", commands.ANALYZE, uri, name)
        yield line, _command("Fix…", commands.FIX, uri)
        yield line, _command("Report", commands.REPORT, uri)


def _change(earlier_db: float | None, now_db: float | None) -> str:
    """An SQNR at either end of its range stands for an identical or a NaN output, and is no figure."""
    if earlier_db is None or now_db is None or max(abs(earlier_db), abs(now_db)) >= EXACT_DB:
        return ""
    return f" · {now_db - earlier_db:+.1f} dB since the last run" * (abs(now_db - earlier_db) >= 0.05)


def _of_classes(server: Server, script: Script, path: str, origin: str) -> Iterator[_Lens]:
    diagnosis = script.view.diagnosis
    classes = grouped(script.view.on_lines(diagnosis.modules_by_class, path, range(1, sys.maxsize)))
    for line, groups in sorted(classes.items()):
        index, worst = worst_first((each, diagnosis.layers_within(each, names)[0]) for each, names in groups)[
            0
        ]
        place = script.view.move(worst.definition) if worst.definition else None
        if place and worst.impact is not None:
            loss = loss_name(diagnosis.report.conversions[index])
            figures = f"{decibels(worst.local_sqnr_db)}, {percent(worst.impact)} of the {loss}"
            title = f"{origin}worst layer: {worst.fqn} ({figures})" + " · stale" * bool(script.staleness)
            yield line, _command(title, commands.REVEAL, server.documents.uri(place.path), place.line)


def _of_outlines(server: Server, script: Script, path: str) -> Iterator[_Lens]:
    for outline in script.view.diagnosis.outlines.values():
        conversion = script.view.report.conversions[index := outline.conversion_index]
        built = next(module.definition for module in conversion.tree if module.from_library)
        if line := script.view.line_of(built, path):
            title = f"Outline of {conversion.model} ({counted(len(conversion.layers), 'layer')})"
            yield line, _command(title, commands.OUTLINE, server.documents.uri(script.path), index)
