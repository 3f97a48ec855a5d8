"""One script with one list of arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from qdqlint.report import Failure, Report
from qdqlint.report.limits import MOST_SOURCE_BYTES, too_large
from qdqlint.report.messages import ALLOW_WRITES, Depth, Precedent, Request, Results, RunMetadata, Until
from qdqlint.report.scratch import with_scratch
from qdqlint.report.stamps import digest
from qdqlint.session import paths, twins
from qdqlint.session.cache import Cache
from qdqlint.session.consent import consent_to
from qdqlint.session.disk import file_size, leading_imports, on_disk, with_failing_source
from qdqlint.session.launcher import is_a_rank, launcher_of, torchrun_of
from qdqlint.session.left_out import LeftOut
from qdqlint.session.record import Conditions, Record, program_of
from qdqlint.session.searches import Searched
from qdqlint.session.snapshot import MOST_ENTRIES
from qdqlint.session.surroundings import Survey, is_among
from qdqlint.session.target import Target, environment, interpreter
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings, project_root
from qdqlint.source.entry_points import conversion_lines
from qdqlint.source.text import parsed

_QUICK_S = 60
_BOUNDED = (
    f"The project has over {MOST_ENTRIES:,} files. In its deepest and largest folders, a change is only "
    "noticed if the script was seen reading the file. The `ignore-changes` setting leaves folders out."
)
_OTHER_PROGRAM = (
    "it has not yet run at your request with this `python`, `env`, `cwd` and `launcher`, "
    "and the functions that the settings name"
)


class Session:
    """Runs a script, at the user's request or by itself, and keeps its last results."""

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
        """Why the last run on save did not start."""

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
        return self.record.changed_text(on_disk) or self.changed_surroundings()

    def changed_surroundings(self) -> str | None:
        """It looks at every file of the project, so it is not for each keystroke."""
        record = self.record
        return record.changed_surroundings(self.settings, self.cwd, self._left_out) if record else None

    def may_depend_on(self, path: str) -> bool:
        """Whether a change of this file is a reason to look at the surroundings again."""
        surroundings = self.record and self.record.surroundings
        if not surroundings or not Path(path).is_relative_to(project := surroundings.project.root):
            return False
        is_known = os.path.relpath(path, project) in surroundings.project.stamps
        return is_known or os.path.islink(path) or not self._left_out.has_path(path)

    def keep_own_streams(self) -> None:
        """Call it when a command answers from the cache."""
        if (record := self.record) and record.surroundings:
            surroundings = record.surroundings.with_own_streams(self._left_out)
            if surroundings != record.surroundings:
                self.record = dataclasses.replace(record, surroundings=surroundings)
                self._cache.store(self.target, self.settings.args, self.record)

    @property
    def _project(self) -> str:
        return str(project_root(Path(self.target.script)))

    @property
    def _left_out(self) -> LeftOut:
        return LeftOut(self._project, self.settings.ignore_changes, str(self._cache.folder))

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
        if obstacle := self.obstacle_to_protection():
            return obstacle
        if self.settings.run_on_save != "auto":
            return None if self.settings.run_on_save == "always" else '`run-on-save` is "never"'
        opt_in = '; set `run-on-save = "always"` to run it anyway'
        return f"it takes {milestone.elapsed_s:.0f} s{opt_in}" if milestone.elapsed_s >= _QUICK_S else None

    def obstacle_to_protection(self) -> str | None:
        precedent = self.record and self.record.precedent
        if self.settings.allow_writes or not (precedent and precedent.unredirectable_write):
            return None
        return (
            f"it writes {os.path.basename(precedent.unredirectable_write)} in a way that qdqlint cannot "
            f"redirect, and this system cannot refuse the write; {ALLOW_WRITES}"
        )

    def _consent_to(self, conditions: Conditions) -> str:
        return consent_to(repr((self.target.script, self.target.module, conditions.program)))

    def analyze(
        self,
        callbacks: RunCallbacks,
        until: Until = "end",
        changed: Callable[[], None] = lambda: None,
        dump_dir: str | None = None,
    ) -> None:
        """A run that the user asked for. `changed` is called whenever there are new results."""
        settings = self.settings
        request = dataclasses.replace(self._request(settings), until=until, seed=secrets.randbits(31))
        if dump_dir and (launcher := launcher_of(settings)):
            there = paths.outward(launcher.path_map).path(dump_dir)
            callbacks.output(f"qdqlint: the artifacts are written on the launcher's side, under {there}.\n")
        self._run(
            dataclasses.replace(request, dump_dir=dump_dir), settings, callbacks, changed, is_asked=True
        )

    def refresh(self, callbacks: RunCallbacks, changed: Callable[[], None] = lambda: None) -> None:
        """A run that we start. It ends where the user's last one had given us all that we need."""
        assert self.record
        settings = self.settings
        request = dataclasses.replace(self._own_request(settings), stop_at=self.record.milestone)
        self.interruption = None
        if self.record.conditions.program == program_of(settings, request.cwd):
            self._run(request, settings, callbacks, changed)
        else:
            self.interruption = _OTHER_PROGRAM

    def prepare_to_fix(
        self, callbacks: RunCallbacks, changed: Callable[[], None] = lambda: None, anew: bool = False
    ) -> None:
        """Gets fresh results, under protection. The request to fix is the user's request to run."""
        record, settings = self.record, self.settings
        conditions = Conditions.of(settings, self.cwd)
        is_known = record is not None and not anew and _has_milestone_for(record, conditions)
        if record and is_known and not (self.failed or self.staleness()):
            return
        request = self._own_request(settings)
        if record and is_known:
            request = dataclasses.replace(request, stop_at=record.milestone)
        else:
            request = dataclasses.replace(request, seed=secrets.randbits(31))
        self._run(request, settings, callbacks, changed, is_asked=True)

    def _run(
        self,
        request: Request,
        settings: Settings,
        callbacks: RunCallbacks,
        changed: Callable[[], None],
        is_asked: bool = False,
    ) -> None:
        """With the settings that it began with: the editor may lay others in their place at any time."""
        last, conditions = self.record, Conditions.of(settings, request.cwd)
        consent = last.consent if last and not is_asked else self._consent_to(conditions)
        survey = None
        if not launcher_of(settings):
            earlier = last.surroundings if last else None
            survey = Survey(request, environment(settings), self._left_out, earlier)

        def take(results: Results, over: bool) -> None:
            report = with_failing_source(self._localized(results.report))
            for path in twins.differing(report) if over and launcher_of(settings) else ():
                callbacks.output(f"qdqlint: {path} differs from the file that ran on the launcher's side.\n")
            if report.has_results:
                until = "milestone" if request.stop_at or request.is_protected else request.until
                surroundings = survey.surroundings(results) if survey else None
                self.record = Record(
                    _with_note(report, _BOUNDED)
                    if surroundings and surroundings.project.unscanned
                    else report,
                    results.metadata,
                    conditions,
                    time.time(),
                    request.seed,
                    until if over else "unfinished",
                    request.stop_at or results.metadata.milestone,
                    tuple(run.output.sqnr_db for run in last.report.conversions) if last else (),
                    searches=last.searches if last else (),
                    consent=consent,
                    witnessed_at=time.time(),
                    surroundings=surroundings,
                    precedent=_precedent(last, request, results, survey),
                )
            self.failed = None if report.has_results else report
            if over and report.has_results and self.record and not is_a_rank():
                self._cache.store(self.target, settings.args, self.record)
            changed()

        def early(results: Results) -> None:
            if results.report.has_results and not results.final:
                take(results, over=False)

        take(self._execute(request, settings, dataclasses.replace(callbacks, results=early)), over=True)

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

    def known_trial(self, edited_sources: Mapping[str, str]) -> Report | None:
        return self.record.trials.get(_key(edited_sources, self.settings)) if self.record else None

    def trial(
        self,
        edited_sources: Mapping[str, str],
        callbacks: RunCallbacks,
        depth: Depth = "output",
        to_end: bool = False,
    ) -> Report:
        """What the script gives with `overlay` in place of some files, up to its milestone or its end."""
        record, settings = self.record, self.settings
        assert record
        is_kept = depth == "output" and not to_end
        if is_kept and (known := self.known_trial(edited_sources)):
            return known
        if copy := next((path for path in edited_sources if Path(path).is_relative_to(self._copies)), None):
            message = f"{os.path.basename(copy)} exists only on the launcher's side, so it cannot be edited."
            return self._refusal(message)
        stop_at = None if to_end else record.milestone
        request = dataclasses.replace(
            self._own_request(settings), edited_sources=dict(edited_sources), depth=depth, stop_at=stop_at
        )
        is_same_program = record.conditions.program == program_of(settings, request.cwd)
        if obstacle := self.obstacle_to_protection() if is_same_program else _OTHER_PROGRAM:
            return self._refusal(f"The script was not run, because {obstacle}.")
        results = self._execute(request, settings, callbacks)
        report = self._localized(results.report)
        if edited := _edited_between(record.report, report, edited_sources) or self.changed_input(
            results.metadata
        ):
            return self._refusal(f"{os.path.basename(edited)} changed while the fix was measured.")
        if is_kept:
            record.trials[_key(edited_sources, settings)] = dataclasses.replace(report, sources={})
            self._cache.store(self.target, settings.args, record)
        return report

    def changed_input(self, trial: RunMetadata | None = None) -> str | None:
        """A file that has changed since the results, and that the script does not write itself."""
        assert self.record
        seen, surroundings = self.record.metadata, self.record.surroundings
        own = seen.writes.paths | (trial.writes.paths if trial else set())
        if surroundings:
            own |= {*surroundings.outputs, *surroundings.unseen_writes}
            changed: Iterable[str] = self.record.changed_files(self._left_out)
        else:  # Behind a launcher, only the trial has seen the files.
            stamps = trial.files if trial else {}
            changed = (path for path in stamps.keys() & seen.files.keys() if stamps[path] != seen.files[path])
        folders = {os.path.dirname(path) for path in own}
        return next((path for path in changed if not is_among(path, own) and path not in folders), None)

    def _refusal(self, message: str) -> Report:
        return Report(self.target.script, failure=Failure("environment", message))

    def _request(self, settings: Settings) -> Request:
        return Request(
            self.target.script,
            self.cwd,
            self._project,
            self.target.module,
            settings.args,
            settings.measuring,
            seed=self.record.seed if self.record else 0,
            timeout_s=settings.timeout_s,
            memory_limit_mb=settings.memory_limit_mb,
            preload=leading_imports(self.target.script)
            + (self.record.metadata.libraries if self.record else ()),
            earlier_setup=self.record.metadata.setup if self.record else None,
            torchrun=torchrun_of(settings),
            is_rank=is_a_rank(),
        )

    def _own_request(self, settings: Settings) -> Request:
        """For a run that we start."""
        precedent = (self.record and self.record.precedent) or Precedent()
        return dataclasses.replace(
            self._request(settings), is_protected=not settings.allow_writes, precedent=precedent
        )

    def _execute(self, request: Request, settings: Settings, callbacks: RunCallbacks) -> Results:
        if (size := file_size(request.script)) > MOST_SOURCE_BYTES:
            reason = too_large(os.path.basename(request.script), size, MOST_SOURCE_BYTES)
            return Results(self._refusal(reason), RunMetadata())
        launcher = launcher_of(settings)
        with contextlib.nullcontext(request) if launcher else with_scratch(request) as request:
            return self._workers.run(
                request, interpreter(settings), environment(settings), callbacks, launcher
            )


def _key(edited_sources: Mapping[str, str], settings: Settings) -> str:
    edits = sorted((path, parsed(text).meaning) for path, text in edited_sources.items())
    return digest(repr((edits, settings.allow_writes)))


def _has_milestone_for(record: Record, conditions: Conditions) -> bool:
    """Whether a run that ends at the record's milestone would still see all that the script converts."""
    then = record.conditions
    if record.until not in ("end", "milestone") or record.report.failure:
        return False
    return (then.program, then.measuring) == (conditions.program, conditions.measuring) and all(
        len(conversion_lines(parsed(text))) == len(conversion_lines(on_disk(path)))
        for path, text in record.report.sources.items()
    )


def _precedent(
    last: Record | None, request: Request, results: Results, survey: Survey | None
) -> Precedent | None:
    seen = results.metadata.precedent
    if request.is_protected:
        return last.precedent if last else None
    if not (seen and survey):  # Behind a launcher we cannot compare the files, so nothing counts as harmless.
        return seen and Precedent()
    write = survey.unredirectable_write(results)
    if results.final and not (results.report.failure or request.stop_at or request.until != "end"):
        return dataclasses.replace(seen, unredirectable_write=write)
    # A run that ended early has not shown all that the script does.
    known = (last and last.precedent) or Precedent()
    return dataclasses.replace(known, unredirectable_write=write or known.unredirectable_write)


def _with_note(report: Report, note: str) -> Report:
    runs = (dataclasses.replace(run, notes=(*run.notes, note)) for run in report.conversions)
    return dataclasses.replace(report, runs=tuple(runs))


def _edited_between(earlier: Report, trial: Report, edited_sources: Mapping[str, str]) -> str | None:
    """An undo would make the earlier results fresh again, and with them a trial of other code."""
    for path, text in trial.sources.items():
        before = earlier.sources.get(path, text)
        if path not in edited_sources and text != before and parsed(text).meaning != parsed(before).meaning:
            return path
    return None
