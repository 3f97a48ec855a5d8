"""What the page shows, as JSON data. Locations are those in the text as it is now."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import PurePath

from qdqlint import __version__
from qdqlint.page.before_and_after import before_and_after
from qdqlint.page.blocks import block_maps
from qdqlint.page.layers import layer_of
from qdqlint.page.plain import Json, figure, place
from qdqlint.page.plans import plans_of, search_of
from qdqlint.page.subject import Subject
from qdqlint.page.verdict import verdict_of
from qdqlint.report import Location, Lowering
from qdqlint.report.inventory import impact_by_op
from qdqlint.report.output_state import state_of
from qdqlint.report.serialization import to_plain
from qdqlint.rules import lowering_tables, script_error
from qdqlint.rules.finding import Finding, place_of
from qdqlint.rules.history_table import history_table
from qdqlint.rules.summary import breakdown, describe_comparison, headline, loss_name
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView


def content_of(subject: Subject) -> Json:
    view, record = subject.view, subject.record
    report, script = view.report, PurePath(view.report.script)
    placed = [(x, each) for each in view.diagnostics for x in each.findings if x.code != script_error.CODE]
    placed.sort(key=lambda pair: pair[0].rank())
    findings = [finding for finding, _ in placed]
    return {
        "version": __version__,
        "script": report.script,
        "uri": subject.uri,
        "folder": script.parent.name,
        "name": script.name,
        "commandFolder": os.getcwd() if subject.fix_command else None,
        "measuredAt": record.created_at if record and report.has_results else None,
        "isRunning": bool(record and record.until == "unfinished"),
        "stale": subject.stale,
        "failure": subject.failure and _failure(subject.failure, view),
        "threshold": view.diagnosis.settings.sqnr_threshold_db,
        "findings": [_finding(view, *pair) for pair in placed],
        "runs": [_conversion(subject, index, findings) for index in range(len(report.conversions))],
        "lowerings": [_lowering(each) for each in report.lowerings],
    }


def _failure(failed: DiagnosisView, shown: DiagnosisView) -> Json | None:
    if not (failure := failed.report.failure):
        return None
    location = failure.location and failed.move(failure.location)
    source = location and failed.source(location.path)
    return {
        "kind": failure.kind,
        "message": failure.message,
        "traceback": failure.traceback,
        "place": place(location),
        "code": source.line(location.line).strip() if source and location else None,
        "isOfOtherRun": failed.report is not shown.report,
    }


def _finding(view: DiagnosisView, finding: Finding, diagnostic: Diagnostic) -> Json:
    index = finding.conversion_index
    layer = None if index is None else view.diagnosis.layer(index, finding.layer)
    return {
        "code": finding.code,
        "severity": finding.severity,
        "message": finding.message,
        "cause": finding.cause and finding.cause.text,
        "run": index,
        "layer": finding.layer,
        "place": place(Location(diagnostic.path, diagnostic.line)),
        "ran": place(finding.location),
        "isAtLayer": index is not None
        and layer is not None
        and finding.location == place_of(layer, view.report.conversions[index]),
    }


def _conversion(subject: Subject, index: int, findings: Sequence[Finding]) -> Json:
    view = subject.view
    conversion = view.report.conversions[index]
    output, own = conversion.output, [each for each in findings if each.conversion_index in (index, None)]
    verdict = verdict_of(conversion, own, view.diagnosis.settings.sqnr_threshold_db)
    return {
        "name": conversion.name,
        "flow": conversion.flow,
        "verdict": to_plain(verdict),
        "headline": headline(conversion),
        "inputs": describe_comparison(conversion),
        "notes": conversion.notes,
        "state": state_of(output),
        "breakdown": [each for each in breakdown(conversion) if not each[0].endswith(" by op")],
        "steps": to_plain(history_table(conversion)),
        "isChanged": conversion.history.is_changed,
        "loss": loss_name(conversion),
        "impactByOp": [(op, figure(share)) for op, share in impact_by_op(conversion.layers).items()],
        "sqnr": None if state_of(output) == "not-finite" else figure(output.sqnr_db),
        "kl": figure(output.kl_divergence) if output.loss == "kl" else None,
        "bytes": conversion.weight_bytes,
        "layers": [layer_of(view, index, layer) for layer in conversion.layers],
        "blockMaps": to_plain(block_maps(conversion.layers)),
        "plans": plans_of(subject, index, needs_a_fix=verdict.tone != "good"),
        "search": search_of(subject.record, index, conversion),
        "change": before_and_after(subject, index),
    }


def _lowering(lowering: Lowering) -> Json:
    return {
        "name": lowering.name,
        "run": lowering.run,
        "headline": lowering_tables.headline(lowering),
        "notes": lowering_tables.notes(lowering),
        "tables": to_plain(lowering_tables.tables(lowering)),
    }
