"""One script with one list of arguments."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from qdqlint.report import Failure, Report
from qdqlint.report.messages import Request, Results, RunMetadata, Until
from qdqlint.report.scratch import with_scratch
from qdqlint.report.size_limits import MOST_SOURCE_BYTES, too_large
from qdqlint.session import permission
from qdqlint.session.cache import Cache
from qdqlint.session.disk import on_disk, with_failing_source
from qdqlint.session.failures import FailedState, is_rewritten, late_failure
from qdqlint.session.freshness.conditions import Conditions, program_of
from qdqlint.session.freshness.ignored import IgnoredChanges
from qdqlint.session.record import Record
from qdqlint.session.recorder import Recorder
from qdqlint.session.remote import copies, paths
from qdqlint.session.remote.launcher import is_a_rank, launcher_of
from qdqlint.session.request import request_for
from qdqlint.session.search_record import SearchRecord
from qdqlint.session.target import Target, environment, interpreter
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings, project_root

_INTERRUPTED = "The run was interrupted, so these figures are partial."
UNSEEN_CHANGES = "files on the launcher's side may have changed"
_RECENT_S = 5.0
"""How long results from a launcher's side count as fresh, which is long enough to show them."""


class Session:
    """Keeps a script's last results, tells whether they are fresh, and runs the script to renew them."""

    def __init__(self, target: Target, settings: Settings, workers: Workers, cache: Cache) -> None:
        self.target = target
        self.settings = settings
        """The editor may replace them at any time, so a run holds on to those that it began with."""
        self.copies = cache.folder.resolve() / "remote"
        """The folder for copies of the files that exist only on a launcher's side."""
        self._workers = workers
        self._cache = cache
        self._last_results_at = 0.0
        self.record = cache.load(target, settings.args)
        """The last results. They outlast a run that fails."""
        self.failed: Report | None = None
        """The last run, if it gave no results."""
        self._failed_state: FailedState | None = None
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
        if self.record.until == "interrupted":
            return "the run was interrupted"
        return self.record.changed_text(on_disk) or self.change_outside_code()

    def change_outside_code(self) -> str | None:
        """In data, settings, packages or variables. It looks at every file, so it is not for a keystroke."""
        if not (record := self.record):
            return None
        settings, ignored = self.settings, self.ignored
        if reason := Conditions.of(settings, self.cwd).difference(record.conditions):
            return reason
        if launcher_of(settings):
            # Only the launcher could tell, and it is not started without being asked.
            is_recent = 0 <= time.time() - self._last_results_at < _RECENT_S
            return None if is_recent else UNSEEN_CHANGES
        variables = (f"${name} changed" for name in record.changed_variables(environment(settings), ignored))
        files = (f"{os.path.basename(path)} changed" for path in record.changed_files(ignored))
        return next(variables, None) or next(files, None)

    def may_be_mended(self) -> bool:
        """Whether the last error that was seen belongs to code or conditions that have changed since."""
        if self.failed and (state := self._failed_state):
            return not state.still_holds(Conditions.of(self.settings, self.cwd))
        if not (record := self.record):
            return False
        late = late_failure(record.report) if record.report.failure else record.unreached_failure
        return late is not None and is_rewritten(late)

    def may_depend_on(self, path: str) -> bool:
        """Whether a change of this file could make the results stale."""
        fingerprint = self.record and self.record.fingerprint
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

    def load_plans(self, key: str) -> Any:
        return self._cache.load_plans(self.target, self.settings.args, key)

    def store_plans(self, key: str, plans: Any) -> None:
        self._cache.store_plans(self.target, self.settings.args, key, plans)

    def keep_own_streams(self) -> None:
        """Call it when a command answers from the cache."""
        if (record := self.record) and record.fingerprint:
            fingerprint = record.fingerprint.with_own_streams(self.ignored)
            if fingerprint != record.fingerprint:
                self.record = replace(record, fingerprint=fingerprint)
                self.store(self.record, self.settings)

    def keep_search(self, search: SearchRecord) -> None:
        assert self.record
        others = (each for each in self.record.searches if each.run != search.run)
        self.record = replace(self.record, searches=(*others, search))
        self.store(self.record, self.settings)

    def analyze(self, callbacks: RunCallbacks, until: Until = "end", dump_dir: str | None = None) -> None:
        """A run that the user asked for."""
        settings = self.settings
        request = request_for(self.target, settings, self.cwd, self.record, protect=False)
        if dump_dir and (launcher := launcher_of(settings)):
            there = paths.to_remote(launcher.path_map).path(dump_dir)
            callbacks.output(f"qdqlint: the artifacts are written on the launcher's side, under {there}.\n")
        request = replace(request, until=until, seed=secrets.randbits(31), dump_dir=dump_dir)
        self._run(request, settings, callbacks, is_asked=True)

    def refresh(self, callbacks: RunCallbacks) -> None:
        """A run that we start. It ends at the milestone of the user's last one."""
        record, settings = self.record, self.settings
        request = request_for(self.target, settings, self.cwd, record, protect=True)
        # The settings may have been replaced since the caller looked for an obstacle.
        if record and record.conditions.program == program_of(settings, request.cwd):
            self._run(replace(request, stop_at=record.milestone), settings, callbacks, is_asked=False)

    def prepare_to_fix(self, callbacks: RunCallbacks, anew: bool = False) -> None:
        """Gets fresh results, under protection. The request to fix is the user's request to run."""
        record, settings = self.record, self.settings
        request = request_for(self.target, settings, self.cwd, record, protect=True)
        if anew or not (record and record.has_milestone_for(Conditions.of(settings, request.cwd))):
            self._run(replace(request, seed=secrets.randbits(31)), settings, callbacks, is_asked=True)
        elif self.failed or self.staleness():
            self._run(replace(request, stop_at=record.milestone), settings, callbacks, is_asked=True)

    def execute(self, request: Request, settings: Settings, callbacks: RunCallbacks) -> Results:
        """Has a worker carry out the request, and keeps nothing of its results."""
        script, launcher = request.script, launcher_of(settings)
        if os.path.isfile(script) and (size := os.path.getsize(script)) > MOST_SOURCE_BYTES:
            failure = Failure("environment", too_large(os.path.basename(script), size, MOST_SOURCE_BYTES))
            return Results(Report(script, failure=failure), RunMetadata())
        python, env = interpreter(settings), environment(settings)
        with contextlib.nullcontext(request) if launcher else with_scratch(request) as request:
            return self._workers.run(request, python, env, callbacks, launcher)

    def _run(self, request: Request, settings: Settings, callbacks: RunCallbacks, is_asked: bool) -> None:
        """Shows results as they come, since the script may go on for long after its last conversion."""
        recorder = Recorder(request, settings, self.ignored, self.record, is_asked)

        def take(results: Results, is_over: bool) -> Report:
            report = with_failing_source(copies.with_copies(results.report, settings, self.copies))
            if report.has_results:
                record = recorder.record(report, results, is_over)
                self._last_results_at, self.record, self.failed = record.created_at, record, None
                if is_over and not is_a_rank():
                    self.store(record, settings)
            else:
                self._failed_state = FailedState.of(report, Conditions.of(settings, request.cwd))
                self.failed = report
            self.on_results()
            return report

        latest: list[Results] = []

        def take_early(results: Results) -> None:
            latest[:] = [results]
            if results.report.has_results and not results.final:
                take(results, is_over=False)

        earlier = self.record
        try:
            results = self.execute(request, settings, replace(callbacks, results=take_early))
        except KeyboardInterrupt:
            if latest and latest[0].final:  # Only the script's exit handlers were left.
                take(latest[0], is_over=True)
            elif self.record is not earlier:
                self._keep_interrupted(earlier, settings)
            raise
        report = take(results, is_over=True)
        for path in copies.differing(report) if launcher_of(settings) else ():
            callbacks.output(f"qdqlint: {path} differs from the file that ran on the launcher's side.\n")

    def _keep_interrupted(self, earlier: Record | None, settings: Settings) -> None:
        """Partial results never take the place of fresh ones in the cache, and set no milestone."""
        assert self.record
        report = self.record.report
        noted = tuple(replace(each, notes=(*each.notes, _INTERRUPTED)) for each in report.conversions)
        partial = replace(
            self.record, report=replace(report, runs=noted), until="interrupted", milestone=None
        )
        self.record = earlier
        if self.staleness() and not is_a_rank():
            self.store(partial, settings)
        self.record = partial
