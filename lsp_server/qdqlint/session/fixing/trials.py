"""Runs a script with an edit applied in memory, for `check`, `fix` and the editor alike."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from qdqlint.fixes.controls import needs_control, unrelated_failure
from qdqlint.report import Failure, Report
from qdqlint.report.messages import Depth
from qdqlint.report.stamps import digest
from qdqlint.session.permission import obstacle_to_trial
from qdqlint.session.remote.copies import with_copies
from qdqlint.session.request import request_for
from qdqlint.session.session import Session
from qdqlint.session.workers import RunCallbacks
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.text import parsed
from qdqlint.source.yaml_source import source_of


@dataclass(frozen=True)
class Trial:
    """What the script gave with an edit. The line of its failure refers to the text without the edit."""

    report: Report
    unrelated_failure: Failure | None
    """Why the report says nothing about the edit."""


class TrialRunner:
    """Runs and remembers the trials of a session that has results. `edited` maps paths to their new text."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def run(
        self, edited: dict[str, str], callbacks: RunCallbacks, depth: Depth = "output", to_end: bool = False
    ) -> Trial:
        """With a control, where it is in doubt whether the edit caused what came out."""
        assert self._session.record
        baseline, report = self._session.record.report, self.execute(edited, callbacks, depth, to_end)
        control = self.execute({}, callbacks) if not to_end and needs_control(baseline, report) else None
        return _trial(edited, baseline, report, control)

    def recall(self, edited: dict[str, str]) -> Trial | None:
        """What `run` would give, if that takes no run."""
        record, control = self._session.record, None
        if not (record and (report := self.stored(edited))):
            return None
        if needs_control(record.report, report) and not (control := self.stored({})):
            return None
        return _trial(edited, record.report, report, control)

    def stored(self, edited: dict[str, str]) -> Report | None:
        record = self._session.record
        return record.trials.get(_key(edited, self._session.settings)) if record else None

    def execute(
        self, edited: dict[str, str], callbacks: RunCallbacks, depth: Depth = "output", to_end: bool = False
    ) -> Report:
        """One protected run, up to the milestone or the script's end, without a control."""
        session = self._session
        record, settings, is_kept = session.record, session.settings, depth == "output" and not to_end
        assert record
        if is_kept and (known := self.stored(edited)):
            return known
        if copy := next((path for path in edited if Path(path).is_relative_to(session.copies)), None):
            name = os.path.basename(copy)
            return self._refusal(f"{name} exists only on the launcher's side, so it cannot be edited.")
        request = request_for(session.target, settings, session.cwd, record, protect=True)
        if obstacle := obstacle_to_trial(record, settings, request.cwd):
            return self._refusal(f"The script was not run, because {obstacle}.")
        stop_at = None if to_end else record.milestone
        tokens = () if to_end else record.metadata.token_batches
        request = replace(request, edited_sources=edited, depth=depth, stop_at=stop_at, token_batches=tokens)
        results = session.execute(request, settings, callbacks)
        report = with_copies(results.report, settings, session.copies)
        changed = _changed_source(record.report, report, edited)
        if changed := changed or record.changed_input(session.ignored, results.metadata):
            return self._refusal(f"{os.path.basename(changed)} changed while the fix was measured.")
        if is_kept:
            record.trials[_key(edited, settings)] = replace(report, sources={})
            session.store(record, settings)
        return report

    def _refusal(self, message: str) -> Report:
        return Report(self._session.target.script, failure=Failure("environment", message))


def _trial(edited: dict[str, str], baseline: Report, report: Report, control: Report | None) -> Trial:
    """A line that the edit added is no line of the user's."""
    where = report.failure and report.failure.location
    if report.failure and where and where.path in edited and where.path in baseline.sources:
        moved = anchors(parsed(edited[where.path]), parsed(baseline.sources[where.path])).move(where)
        report = replace(report, failure=replace(report.failure, location=moved))
    return Trial(report, unrelated_failure(baseline, report, control))


def _key(edited: dict[str, str], settings: Settings) -> str:
    edits = sorted((path, source_of(path, text).meaning) for path, text in edited.items())
    return digest(repr((edits, settings.allow_writes)))


def _changed_source(earlier: Report, trial: Report, edited: dict[str, str]) -> str | None:
    """Such a trial is not kept: an undo would make the results fresh again, and it with them."""
    for path, text in trial.sources.items():
        before = earlier.sources.get(path, text)
        if path in edited or text == before:
            continue
        if source_of(path, text).meaning != source_of(path, before).meaning:
            return path
    return None
