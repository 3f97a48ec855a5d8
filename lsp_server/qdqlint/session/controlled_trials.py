"""Trials, each held against a control where it is in doubt. The control is a trial with no edit."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from qdqlint.fixes.verdict import needs_control, unrelated_failure
from qdqlint.report import Failure, Location, Report
from qdqlint.report.messages import Depth
from qdqlint.session.session import Session
from qdqlint.session.workers import RunCallbacks
from qdqlint.source.anchors import anchors
from qdqlint.source.text import parsed


@dataclass(frozen=True)
class Trial:
    """What the script gave with an edit. The line of its failure refers to the text without the edit."""

    report: Report
    unrelated: Failure | None
    """Why the report says nothing about the edit."""


def run_trial(
    session: Session,
    edited_sources: Mapping[str, str],
    callbacks: RunCallbacks,
    depth: Depth = "output",
    to_end: bool = False,
) -> Trial:
    assert session.record
    baseline = session.record.report
    report = _unedited_lines(
        session.trial(edited_sources, callbacks, depth, to_end), baseline, edited_sources
    )
    control = session.trial({}, callbacks) if not to_end and needs_control(baseline, report) else None
    return Trial(report, unrelated_failure(baseline, report, control))


def recall_trial(session: Session, edited_sources: Mapping[str, str]) -> Trial | None:
    """Runs nothing."""
    if not (session.record and (report := session.known_trial(edited_sources))):
        return None
    baseline, control = session.record.report, None
    if needs_control(baseline, report) and not (control := session.known_trial({})):
        return None
    report = _unedited_lines(report, baseline, edited_sources)
    return Trial(report, unrelated_failure(baseline, report, control))


def with_line(message: str, location: Location | None) -> str:
    return f"{os.path.basename(location.path)}:{location.line}: {message}" if location else message


def _unedited_lines(trial: Report, baseline: Report, edited_sources: Mapping[str, str]) -> Report:
    """A line that the edit added is no line of the user's."""
    where = trial.failure and trial.failure.location
    if not (trial.failure and where and where.path in edited_sources and where.path in baseline.sources):
        return trial
    moved = anchors(parsed(edited_sources[where.path]), parsed(baseline.sources[where.path])).move(where)
    return replace(trial, failure=replace(trial.failure, location=moved))
