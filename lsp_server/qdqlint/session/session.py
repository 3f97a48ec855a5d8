"""One script with one list of arguments."""

from __future__ import annotations

import ast
import dataclasses
import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from qdqlint.report import Failure, Report
from qdqlint.report.messages import Depth, Request, Results, Until
from qdqlint.report.stamps import digest
from qdqlint.session import paths, twins
from qdqlint.session.cache import Cache
from qdqlint.session.launcher import is_a_rank, launcher_of, torchrun_of
from qdqlint.session.record import Conditions, Record, launch_of
from qdqlint.session.searches import Searched
from qdqlint.session.target import Target, environment, interpreter
from qdqlint.session.workers import Observer, Workers
from qdqlint.settings import Settings, project_root
from qdqlint.source.files import read_source
from qdqlint.source.text import Source, parsed

_QUICK_S = 60


def on_disk(path: str) -> Source | None:
    text = read_source(path)
    return None if text is None else parsed(text)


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
        milestone = self.record and self.record.milestone
        if not milestone:
            return "it has not yet run at your request"
        if self.record and self.record.conditions.launch != launch_of(self.settings):
            return "it has not yet run at your request with this `launcher` and `torchrun`"
        if self.settings.run_on_save != "auto":
            return None if self.settings.run_on_save == "always" else '`run-on-save` is "never"'
        opt_in = '; set `run-on-save = "always"` to run it anyway'
        if milestone.written:
            return f"it writes {os.path.basename(milestone.written)} before it is done quantizing{opt_in}"
        return f"it takes {milestone.elapsed_s:.0f} s{opt_in}" if milestone.elapsed_s >= _QUICK_S else None

    def analyze(
        self,
        observer: Observer,
        until: Until = "end",
        changed: Callable[[], None] = lambda: None,
        dump_dir: str | None = None,
    ) -> None:
        """A run that the user asked for. `changed` is called whenever there are new results."""
        request = dataclasses.replace(self._request(), until=until, seed=secrets.randbits(31))
        if dump_dir and (launcher := launcher_of(self.settings)):
            there = paths.outward(launcher.path_map).path(dump_dir)
            observer.output(f"qdqlint: the artifacts are written on the launcher's side, under {there}.\n")
        self._run(dataclasses.replace(request, dump_dir=dump_dir), observer, changed)

    def refresh(self, observer: Observer, changed: Callable[[], None] = lambda: None) -> None:
        """A run that we start. It ends where the user's last one had given us all that we need."""
        assert self.record
        self._run(dataclasses.replace(self._request(), stop_at=self.record.milestone), observer, changed)

    def _run(self, request: Request, observer: Observer, changed: Callable[[], None]) -> None:
        conditions = Conditions.of(self.settings, request.cwd)
        earlier = tuple(run.output.sqnr_db for run in self.record.report.runs) if self.record else ()
        searches = self.record.searches if self.record else ()

        def take(results: Results, over: bool) -> None:
            report, blocked = (
                _with_failing_source(self._localized(results.report)),
                results.receipt.blocked_write,
            )
            for path in twins.differing(report) if over and launcher_of(self.settings) else ():
                observer.output(f"qdqlint: {path} differs from the file that ran on the launcher's side.\n")
            self.interruption = (
                blocked and f"the run stopped where it would write {os.path.basename(blocked)}"
            )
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
                    witnessed_at=time.time(),
                )
            self.failed = None if report.has_results or blocked else report
            if over and report.has_results and self.record and not is_a_rank():
                self._cache.store(self.target, self.settings.args, self.record)
            changed()

        def early(results: Results) -> None:
            if results.report.has_results and not results.final:
                take(results, over=False)

        take(self._execute(request, dataclasses.replace(observer, results=early)), over=True)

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
        record = self.record
        assert record
        if depth == "output" and (known := self.known_trial(overlay)):
            return known
        if copy := next((path for path in overlay if Path(path).is_relative_to(self._copies)), None):
            message = f"{os.path.basename(copy)} exists only on the launcher's side, so it cannot be edited."
            return Report(self.target.script, failure=Failure("environment", message))
        request = dataclasses.replace(
            self._request(), overlay=dict(overlay), depth=depth, stop_at=record.milestone
        )
        report = self._localized(self._execute(request, observer).report)
        if depth == "output":
            record.trials[_key(overlay)] = dataclasses.replace(report, sources={})
            self._cache.store(self.target, self.settings.args, record)
        return report

    def _request(self) -> Request:
        settings = self.settings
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
            preload=_leading_imports(self.target.script)
            + (self.record.receipt.libraries if self.record else ()),
            torchrun=torchrun_of(settings),
            is_rank=is_a_rank(),
        )

    def _execute(self, request: Request, observer: Observer) -> Results:
        settings = self.settings
        return self._workers.run(
            request, interpreter(settings), environment(settings), observer, launcher_of(settings)
        )


def _key(overlay: Mapping[str, str]) -> str:
    return digest(repr(sorted((path, parsed(text).meaning) for path, text in overlay.items())))


def _with_failing_source(report: Report) -> Report:
    """A worker that died could not send the text that its failure refers to."""
    named = [
        report.script,
        *([report.failure.location.path] if report.failure and report.failure.location else []),
    ]
    missing = {
        path: text for path in named if path not in report.sources and (text := read_source(path)) is not None
    }
    return dataclasses.replace(report, sources=report.sources | missing)


def _leading_imports(script: str) -> tuple[str, ...]:
    source = on_disk(script)
    names: list[str] = []
    for statement in source.tree.body if source and source.tree else ():
        match statement:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(str(module), _, 0):
                names.append(module)
            case ast.Expr(ast.Constant()) | ast.ImportFrom():
                pass
            case _:
                break
    return tuple(names)
