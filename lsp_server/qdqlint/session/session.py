"""One script with one list of arguments."""

from __future__ import annotations

import dataclasses
import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from qdqlint.report import Failure, Report
from qdqlint.report.limits import MOST_SOURCE_BYTES, too_large
from qdqlint.report.messages import Depth, Receipt, Request, Results, Until
from qdqlint.report.stamps import digest
from qdqlint.session import paths, twins
from qdqlint.session.cache import Cache
from qdqlint.session.consent import consent_to
from qdqlint.session.disk import file_size, leading_imports, on_disk, with_failing_source
from qdqlint.session.launcher import is_a_rank, launcher_of, torchrun_of
from qdqlint.session.record import Conditions, Record, program_of
from qdqlint.session.searches import Searched
from qdqlint.session.target import Target, environment, interpreter
from qdqlint.session.workers import Observer, Workers
from qdqlint.settings import Settings, project_root
from qdqlint.source.text import parsed

_QUICK_S = 60
_OTHER_PROGRAM = (
    "it has not yet run at your request with this `python`, `env`, `cwd` and `launcher`, "
    "and the functions that the settings name"
)


class Session:
    def __init__(self, target: Target, settings: Settings, workers: Workers, cache: Cache) -> None:
        self.target = target
        self.settings = settings
        self._workers = workers
        self._cache = cache
        cached = cache.load(target, settings.args)
        self.record: Record | None = cached and dataclasses.replace(cached, witnessed_at=0.0)
        """The last results. They outlast a run that fails."""
        self.failed: Report | None = None
        """The last run, if it gave no results."""
        self.interruption: str | None = None

    @property
    def cwd(self) -> str:
        """Unless it is set, the one in which the script last worked."""
        remembered = self.record.conditions.cwd if self.record else ""
        return self.settings.cwd or (
            remembered if os.path.isdir(remembered) else os.path.dirname(self.target.script)
        )

    def staleness(self) -> str | None:
        """Why the results may not be what the files on disk would give."""
        if not self.record:
            return "the script has not run"
        return self.record.changed_text(on_disk) or self.record.changed_surroundings(self.settings, self.cwd)

    def is_answered(self, until: Until) -> bool:
        record = self.record
        if launcher_of(self.settings) or is_a_rank():  # The ranks must all run, or none.
            return False
        return bool(record and record.until == until and not record.report.failure and not self.staleness())

    def obstacle_to_rerun(self) -> str | None:
        """Why we may not run the script without being asked."""
        record = self.record
        milestone = record and record.milestone
        if not (record and milestone) or record.consent != self._consent_to(record.conditions):
            return "it has not yet run at your request"
        if record.conditions.program != program_of(self.settings, self.cwd):
            return _OTHER_PROGRAM
        if self.settings.run_on_save != "auto":
            return None if self.settings.run_on_save == "always" else '`run-on-save` is "never"'
        opt_in = '; set `run-on-save = "always"` to run it anyway'
        if milestone.written:
            return f"it writes {os.path.basename(milestone.written)} before it is done quantizing{opt_in}"
        if milestone.programs:
            return (
                f"it starts `{milestone.programs[0]}`, which may write, before it is done quantizing{opt_in}"
            )
        return f"it takes {milestone.elapsed_s:.0f} s{opt_in}" if milestone.elapsed_s >= _QUICK_S else None

    def _consent_to(self, conditions: Conditions) -> str:
        return consent_to(repr((self.target.script, self.target.module, conditions.program)))

    def analyze(
        self,
        observer: Observer,
        until: Until = "end",
        changed: Callable[[], None] = lambda: None,
        dump_dir: str | None = None,
    ) -> None:
        """A run that the user asked for. `changed` is called whenever there are new results."""
        settings = self.settings
        request = dataclasses.replace(self._request(settings), until=until, seed=secrets.randbits(31))
        if dump_dir and (launcher := launcher_of(settings)):
            there = paths.outward(launcher.path_map).path(dump_dir)
            observer.output(f"qdqlint: the artifacts are written on the launcher's side, under {there}.\n")
        self._run(dataclasses.replace(request, dump_dir=dump_dir), settings, observer, changed)

    def refresh(self, observer: Observer, changed: Callable[[], None] = lambda: None) -> None:
        """A run that we start. It ends where the user's last one had given us all that we need."""
        assert self.record
        settings = self.settings
        request = dataclasses.replace(self._request(settings), stop_at=self.record.milestone)
        if self.record.conditions.program == program_of(settings, request.cwd):
            self._run(request, settings, observer, changed)
        else:
            self.interruption = _OTHER_PROGRAM

    def _run(
        self, request: Request, settings: Settings, observer: Observer, changed: Callable[[], None]
    ) -> None:
        """With the settings that it began with: the editor may lay others in their place at any time."""
        conditions = Conditions.of(settings, request.cwd)
        consent = self.record.consent if request.stop_at and self.record else self._consent_to(conditions)
        earlier = tuple(run.output.sqnr_db for run in self.record.report.runs) if self.record else ()
        searches = self.record.searches if self.record else ()

        def take(results: Results, over: bool) -> None:
            report, blocked = (
                with_failing_source(self._localized(results.report)),
                results.receipt.blocked_write,
            )
            for path in twins.differing(report) if over and launcher_of(settings) else ():
                observer.output(f"qdqlint: {path} differs from the file that ran on the launcher's side.\n")
            self.interruption = blocked and f"the run {_stopped_at(blocked)}"
            if report.has_results and not blocked:
                until = "milestone" if request.stop_at else request.until
                milestone = request.stop_at or results.receipt.milestone
                state = until if over else "unfinished"
                self.record = Record(
                    report,
                    results.receipt,
                    conditions,
                    time.time(),
                    request.seed,
                    state,
                    milestone,
                    earlier,
                    searches=searches,
                    consent=consent,
                    witnessed_at=time.time(),
                )
            self.failed = None if report.has_results or blocked else report
            if over and report.has_results and self.record and not is_a_rank():
                self._cache.store(self.target, settings.args, self.record)
            changed()

        def early(results: Results) -> None:
            if results.report.has_results and not results.final:
                take(results, over=False)

        take(self._execute(request, settings, dataclasses.replace(observer, results=early)), over=True)

    @property
    def _copies(self) -> Path:
        return self._cache.folder.resolve() / "remote"

    def _localized(self, report: Report) -> Report:
        launcher = launcher_of(self.settings)
        return twins.with_copies(report, self._copies / digest(str(launcher))[:12]) if launcher else report

    def keep_search(self, searched: Searched) -> None:
        assert self.record
        others = (each for each in self.record.searches if each.run != searched.run)
        self.record = dataclasses.replace(self.record, searches=(*others, searched))
        self._cache.store(self.target, self.settings.args, self.record)

    def known_trial(self, overlay: Mapping[str, str]) -> Report | None:
        return self.record.trials.get(_key(overlay)) if self.record else None

    def trial(self, overlay: Mapping[str, str], observer: Observer, depth: Depth = "output") -> Report:
        """What the script gives with `overlay` in place of some files. Nothing is written."""
        record, settings = self.record, self.settings
        assert record
        if depth == "output" and (known := self.known_trial(overlay)):
            return known
        if copy := next((path for path in overlay if Path(path).is_relative_to(self._copies)), None):
            message = f"{os.path.basename(copy)} exists only on the launcher's side, so it cannot be edited."
            return self._refusal(message)
        request = dataclasses.replace(
            self._request(settings), overlay=dict(overlay), depth=depth, stop_at=record.milestone
        )
        if record.conditions.program != program_of(settings, request.cwd):
            return self._refusal(f"The script was not run, because {_OTHER_PROGRAM}.")
        results = self._execute(request, settings, observer)
        report = self._localized(results.report)
        if edited := _edited_between(record.report, report, overlay):
            return self._refusal(f"{os.path.basename(edited)} changed while the fix was measured.")
        if blocked := results.receipt.blocked_write:
            report = self._refusal(f"The trial {_stopped_at(blocked)}.")
        if depth == "output":
            record.trials[_key(overlay)] = dataclasses.replace(report, sources={})
            self._cache.store(self.target, settings.args, record)
        return report

    def _refusal(self, message: str) -> Report:
        return Report(self.target.script, failure=Failure("environment", message))

    def _request(self, settings: Settings) -> Request:
        return Request(
            self.target.script,
            self.cwd,
            str(project_root(Path(self.target.script))),
            self.target.module,
            settings.args,
            settings.measuring,
            seed=self.record.seed if self.record else 0,
            timeout_s=settings.timeout_s,
            memory_limit_mb=settings.memory_limit_mb,
            preload=leading_imports(self.target.script)
            + (self.record.receipt.libraries if self.record else ()),
            torchrun=torchrun_of(settings),
            is_rank=is_a_rank(),
        )

    def _execute(self, request: Request, settings: Settings, observer: Observer) -> Results:
        if (size := file_size(request.script)) > MOST_SOURCE_BYTES:
            reason = too_large(os.path.basename(request.script), size, MOST_SOURCE_BYTES)
            return Results(self._refusal(reason), Receipt())
        return self._workers.run(
            request, interpreter(settings), environment(settings), observer, launcher_of(settings)
        )


def _key(overlay: Mapping[str, str]) -> str:
    return digest(repr(sorted((path, parsed(text).meaning) for path, text in overlay.items())))


def _stopped_at(write: str) -> str:
    return f"stopped where it would write {os.path.basename(write)}"


def _edited_between(earlier: Report, trial: Report, overlay: Mapping[str, str]) -> str | None:
    """An undo would make the earlier results fresh again, and with them a trial of other code."""
    for path, text in trial.sources.items():
        before = earlier.sources.get(path, text)
        if path not in overlay and text != before and parsed(text).meaning != parsed(before).meaning:
            return path
    return None
