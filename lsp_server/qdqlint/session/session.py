"""One script with one list of arguments."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qdqlint.fixes.search import SearchRecord
from qdqlint.report import Report
from qdqlint.report.messages import Request, Results, Until
from qdqlint.session import permission
from qdqlint.session.cache import Cache
from qdqlint.session.disk import on_disk, with_failing_source
from qdqlint.session.freshness.conditions import Conditions, program_of
from qdqlint.session.freshness.ignored import IgnoredChanges
from qdqlint.session.freshness.project_fingerprint import Fingerprinter
from qdqlint.session.freshness.snapshot import MOST_ENTRIES
from qdqlint.session.record import Record
from qdqlint.session.remote import copies, paths
from qdqlint.session.remote.launcher import is_a_rank, launcher_of
from qdqlint.session.script_runner import ScriptRunner
from qdqlint.session.target import Target, environment
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings, project_root

_BOUNDED = (
    f"The project has over {MOST_ENTRIES:,} files. In its deepest and largest folders, a change is only "
    "noticed if the script was seen reading the file. The `ignore-changes` setting leaves folders out."
)


class Session:
    """Keeps a script's last results, tells whether they are fresh, and runs the script to renew them."""

    def __init__(self, target: Target, settings: Settings, workers: Workers, cache: Cache) -> None:
        self.target = target
        self.settings = settings
        """The editor may replace them at any time, so a run holds on to those that it began with."""
        self.runner = ScriptRunner(target, workers, cache.folder)
        self._cache = cache
        cached = cache.load(target, settings.args)
        self.record: Record | None = cached and replace(cached, witnessed_at=0.0)
        """The last results. They outlast a run that fails."""
        self.failed: Report | None = None
        """The last run, if it gave no results."""
        self.interruption: str | None = None
        """Why the last run on save did not start."""
        self.on_results: Callable[[], None] = lambda: None
        """Called, on the run's thread, whenever there are new results."""

    @property
    def cwd(self) -> str:
        """Unless it is set, the one in which the script last worked."""
        last = self.record.conditions.cwd if self.record else ""
        return self.settings.cwd or (last if os.path.isdir(last) else os.path.dirname(self.target.script))

    @property
    def last_report(self) -> Report | None:
        return self.failed or (self.record.report if self.record else None)

    @property
    def ignored(self) -> IgnoredChanges:
        project = str(project_root(Path(self.target.script)))
        return IgnoredChanges(project, self.settings.ignore_changes, str(self._cache.folder))

    def staleness(self) -> str | None:
        """Why the results may not be what the files on disk would give."""
        if not self.record:
            return "the script has not run"
        return self.record.changed_text(on_disk) or self.change_outside_code()

    def change_outside_code(self) -> str | None:
        """In data, settings, packages or variables. It looks at every file, so it is not for a keystroke."""
        return self.record.change_outside_code(self.settings, self.cwd, self.ignored) if self.record else None

    def may_depend_on(self, path: str) -> bool:
        """Whether a change of this file could make the results stale."""
        fingerprint = self.record and self.record.surroundings
        if not fingerprint or not Path(path).is_relative_to(project := fingerprint.project.root):
            return False
        is_known = os.path.relpath(path, project) in fingerprint.project.stamps
        return is_known or os.path.islink(path) or not self.ignored.has_path(path)

    def is_answered(self, until: Until) -> bool:
        """Whether the cached results are those that a new run would give."""
        record = self.record
        if launcher_of(self.settings) or is_a_rank():  # The ranks must all run, or none.
            return False
        return bool(record and record.until == until and not record.report.failure and not self.staleness())

    def obstacle_to_rerun(self) -> str | None:
        """Why we may not run the script without being asked."""
        return permission.obstacle_to_rerun(self.target, self.record, self.settings, self.cwd)

    def store(self, record: Record, settings: Settings) -> None:
        self._cache.store(self.target, settings.args, record)

    def keep_own_streams(self) -> None:
        """Call it when a command answers from the cache."""
        if (record := self.record) and record.surroundings:
            fingerprint = record.surroundings.with_own_streams(self.ignored)
            if fingerprint != record.surroundings:
                self.record = replace(record, surroundings=fingerprint)
                self.store(self.record, self.settings)

    def keep_search(self, search: SearchRecord) -> None:
        assert self.record
        others = (each for each in self.record.searches if each.run != search.run)
        self.record = replace(self.record, searches=(*others, search))
        self.store(self.record, self.settings)

    def analyze(self, callbacks: RunCallbacks, until: Until = "end", dump_dir: str | None = None) -> None:
        """A run that the user asked for."""
        settings = self.settings
        request = self.runner.request(settings, self.cwd, self.record)
        if dump_dir and (launcher := launcher_of(settings)):
            there = paths.to_remote(launcher.path_map).path(dump_dir)
            callbacks.output(f"qdqlint: the artifacts are written on the launcher's side, under {there}.\n")
        request = replace(request, until=until, seed=secrets.randbits(31), dump_dir=dump_dir)
        self._run(request, settings, callbacks, is_asked=True)

    def refresh(self, callbacks: RunCallbacks) -> None:
        """A run that we start. It ends at the milestone of the user's last one."""
        record, settings = self.record, self.settings
        assert record
        request = self.runner.request(settings, self.cwd, record, protect=True)
        is_same_program = record.conditions.program == program_of(settings, request.cwd)
        self.interruption = None if is_same_program else permission.OTHER_PROGRAM
        if is_same_program:
            self._run(replace(request, stop_at=record.milestone), settings, callbacks, is_asked=False)

    def prepare_to_fix(self, callbacks: RunCallbacks, anew: bool = False) -> None:
        """Gets fresh results, under protection. The request to fix is the user's request to run."""
        record, settings = self.record, self.settings
        request = self.runner.request(settings, self.cwd, record, protect=True)
        if anew or not (record and record.has_milestone_for(Conditions.of(settings, request.cwd))):
            self._run(replace(request, seed=secrets.randbits(31)), settings, callbacks, is_asked=True)
        elif self.failed or self.staleness():
            self._run(replace(request, stop_at=record.milestone), settings, callbacks, is_asked=True)

    def _run(self, request: Request, settings: Settings, callbacks: RunCallbacks, is_asked: bool) -> None:
        last, conditions = self.record, Conditions.of(settings, request.cwd)
        consent = last.consent if last and not is_asked else permission.consent_to(self.target, conditions)
        fingerprinter = None
        if not launcher_of(settings):
            earlier = last.surroundings if last else None
            fingerprinter = Fingerprinter(request, environment(settings), self.ignored, earlier)

        def take(results: Results, is_over: bool) -> None:
            report = with_failing_source(self.runner.localized(results.report, settings))
            for path in copies.differing(report) if is_over and launcher_of(settings) else ():
                callbacks.output(f"qdqlint: {path} differs from the file that ran on the launcher's side.\n")
            if report.has_results:
                until = "milestone" if request.stop_at or request.is_protected else request.until
                fingerprint = fingerprinter.fingerprint(results) if fingerprinter else None
                self.record = Record(
                    _with_note(report, _BOUNDED) if fingerprint and fingerprint.project.unscanned else report,
                    results.metadata,
                    conditions,
                    time.time(),
                    request.seed,
                    until if is_over else "unfinished",
                    request.stop_at or results.metadata.milestone,
                    tuple(each.output.sqnr_db for each in last.report.conversions) if last else (),
                    searches=last.searches if last else (),
                    consent=consent,
                    witnessed_at=time.time(),
                    surroundings=fingerprint,
                    precedent=permission.next_precedent(last, request, results, fingerprinter),
                )
            self.failed = None if report.has_results else report
            if is_over and report.has_results and self.record and not is_a_rank():
                self.store(self.record, settings)
            self.on_results()

        def take_early(results: Results) -> None:
            if results.report.has_results and not results.final:
                take(results, is_over=False)

        take(self.runner.execute(request, settings, replace(callbacks, results=take_early)), is_over=True)


def _with_note(report: Report, note: str) -> Report:
    return replace(
        report, runs=tuple(replace(each, notes=(*each.notes, note)) for each in report.conversions)
    )
