"""Turns the results of a run into the record that is stored."""

from __future__ import annotations

import time
from dataclasses import replace

from qdqlint.report import Report
from qdqlint.report.messages import Allowlist, Request, Results
from qdqlint.session.earlier import earlier_results
from qdqlint.session.failures import has_reached, late_failure
from qdqlint.session.freshness.conditions import Conditions
from qdqlint.session.freshness.ignored import IgnoredChanges
from qdqlint.session.freshness.project_fingerprint import Fingerprinter
from qdqlint.session.freshness.snapshot import MOST_ENTRIES
from qdqlint.session.permission import signature_of
from qdqlint.session.record import Record
from qdqlint.session.remote.launcher import launcher_of
from qdqlint.session.target import Target, environment
from qdqlint.settings import Settings

_BOUNDED = (
    f"The project has over {MOST_ENTRIES:,} files. In its deepest and largest folders, a change is only "
    "noticed if the script was seen reading the file. The `ignore-changes` setting leaves folders out."
)


class Recorder:
    """Notes the state of the project before a run starts, and makes a record of each of the run's results."""

    def __init__(
        self,
        request: Request,
        settings: Settings,
        ignored: IgnoredChanges,
        last: Record | None,
        is_asked: bool,
    ) -> None:
        self._request = request
        self._settings = settings
        self._last = last
        self._conditions = Conditions.of(settings, request.cwd)
        target = Target(request.script, request.module)
        self._signature = last.signature if last and not is_asked else signature_of(target, self._conditions)
        self._fingerprinter = None
        if not launcher_of(settings):
            earlier = last.fingerprint if last else None
            self._fingerprinter = Fingerprinter(request, environment(settings), ignored, earlier)

    def record(self, report: Report, results: Results, is_over: bool) -> Record:
        """`report` is that of `results`, with each of its locations in a file that this machine has."""
        request, last = self._request, self._last
        fingerprint = self._fingerprinter.fingerprint(results) if self._fingerprinter else None
        if fingerprint and fingerprint.project.unscanned:
            noted = (replace(each, notes=(*each.notes, _BOUNDED)) for each in report.conversions)
            report = replace(report, runs=tuple(noted))
        until = "milestone" if request.stop_at or request.is_protected else request.until
        earlier = None
        if last:
            earlier = earlier_results(report, last.report, last.created_at, last.earlier, self._settings)
        return Record(
            report,
            results.metadata,
            self._conditions,
            created_at=time.time(),
            seed=request.seed,
            until=until if is_over else "unfinished",
            milestone=request.stop_at or results.metadata.milestone,
            earlier_sqnr_db=tuple(each.output.sqnr_db for each in last.report.conversions) if last else (),
            searches=last.searches if last else (),
            signature=self._signature,
            fingerprint=fingerprint,
            allowlist=self._allowlist(results),
            unreached_failure=self._unreached_failure(results, is_over),
            earlier=earlier,
        )

    def _unreached_failure(self, results: Results, is_over: bool) -> Report | None:
        milestone, last = self._request.stop_at, self._last
        if not (milestone and last):
            return None
        if is_over and not (results.report.failure or has_reached(milestone, results.metadata.milestone)):
            return None
        got_that_far = has_reached(milestone, last.metadata.milestone)
        return (late_failure(last.report) if got_that_far else None) or last.unreached_failure

    def _allowlist(self, results: Results) -> Allowlist | None:
        """What is known, after this run, of how the script writes files when nothing stops it."""
        request, seen = self._request, results.metadata.precedent
        known = self._last.allowlist if self._last else None
        if request.is_protected:
            return known
        # Behind a launcher we cannot compare the files, so nothing counts as harmless.
        if not (seen and self._fingerprinter):
            return seen and Allowlist()
        write = self._fingerprinter.unredirectable_write(results)
        if results.final and not (results.report.failure or request.stop_at or request.until != "end"):
            return replace(seen, unredirectable_write=write)
        # A run that ended early has not shown all that the script does.
        known = known or Allowlist()
        return replace(known, unredirectable_write=write or known.unredirectable_write)
