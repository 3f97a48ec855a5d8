"""Runs requests one at a time."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from qdqlint.report import Failure, Report
from qdqlint.report.messages import ImportSetup, NeedsColdStart, Request, Results, RunMetadata
from qdqlint.session.fault_log import with_log
from qdqlint.session.freshness.conditions import packages_stamp
from qdqlint.session.remote import paths
from qdqlint.session.remote.launcher import Launcher
from qdqlint.session.workers import host
from qdqlint.session.workers.monitor import RunCallbacks, RunMonitor
from qdqlint.session.workers.process import WorkerProcess


class Workers:
    """Gives each request a worker, and keeps one warm worker for the next request where that is safe."""

    def __init__(self, warm: bool = True, idle_s: float = 600.0) -> None:
        self._may_be_warm = warm
        self._idle_s = idle_s
        self._warm: tuple[object, WorkerProcess] | None = None
        self._libraries: tuple[str, ...] = ()
        self._cold_scripts: set[tuple[str, str]] = set()
        self._setups: dict[tuple[str, str], ImportSetup] = {}
        self._running = threading.Lock()

    def run(
        self,
        request: Request,
        python: str,
        env: Mapping[str, str],
        callbacks: RunCallbacks,
        launcher: Launcher | None = None,
    ) -> Results:
        """With a launcher, `python` and `env` are meant for its side. Paths in and out are this machine's."""
        logging = replace(callbacks, results=lambda early: callbacks.results(with_log(early)))
        key = request.script, str(launcher)
        setup = self._setups.get(key, request.earlier_setup)
        request = replace(request, earlier_setup=setup, idle_s=self._idle_s)
        cwd = paths.remote_request(request, launcher.path_map).cwd if launcher else request.cwd
        start, results = partial(WorkerProcess, python, env, cwd, launcher), None
        with self._running:
            try:
                if self._may_be_warm and _can_fork(request, launcher) and key not in self._cold_scripts:
                    results = self._run_warm(request, _identity(python, env, cwd, launcher), start, logging)
                results = results or _run_cold(request, start(), logging)
            except OSError as error:
                what = f"`{launcher}`" if launcher else f"{python} in {request.cwd}"
                settings = "the `launcher` setting" if launcher else "the `python` and `cwd` settings"
                failure = Failure("environment", f"Cannot start {what}: {error.strerror} ({settings}).")
                results = Results(Report(request.script, failure=failure), RunMetadata())
        # A run that ended early has shown too few of the script's files.
        if (setup := results.metadata.setup) and (results.report.has_results or setup.steers_imports):
            self._setups[key] = setup
        return with_log(results)

    def _run_warm(
        self, request: Request, identity: object, start: Callable[[], WorkerProcess], callbacks: RunCallbacks
    ) -> Results | None:
        """None if the script cannot run in a warm worker."""
        is_reused = bool(self._warm and self._warm[0] == identity and self._warm[1].is_alive)
        if not (self._warm and is_reused):
            self.close()
            self._warm = identity, start()
        forked = replace(request, warm=True, preload=request.preload + self._libraries)
        monitor = RunMonitor(self._warm[1], forked, callbacks, is_ready=is_reused)
        outcome = monitor.follow()
        if isinstance(outcome, NeedsColdStart) and outcome.is_worker_kept and not self._warm[1].launcher:
            return None  # Asking is quick, and the next edit may change the answer.
        if isinstance(outcome, NeedsColdStart) and not (outcome.is_outdated and is_reused):
            self._cold_scripts.add((request.script, str(self._warm[1].launcher)))
            return None
        # It may have just ended for being idle, or have lost its connection while the laptop slept.
        if isinstance(outcome, NeedsColdStart) or (is_reused and monitor.was_never_taken):
            self.close()
            return self._run_warm(request, identity, start, callbacks)
        if monitor.was_never_taken and not self._warm[1].launcher:
            return None  # A library crashed on import. In the script, that has a line.
        self._libraries = outcome.metadata.libraries
        return outcome

    def close(self) -> None:
        if self._warm:
            self._warm[1].kill()
            self._warm, self._libraries = None, ()


def _can_fork(request: Request, launcher: Launcher | None) -> bool:
    """A launcher's side says for itself whether it can."""
    has_ranks = request.is_rank or request.torchrun is not None
    return not has_ranks and (launcher is not None or host.can_keep_a_warm_worker())


def _identity(python: str, env: Mapping[str, str], cwd: str, launcher: Launcher | None) -> object:
    """What a warm worker must have in common with a new one. A relative path is resolved at start-up."""
    entries = [python, *env.get("PYTHONPATH", "/").split(":" if launcher else os.pathsep)]
    is_relative = not all(entry.startswith("/") or os.path.isabs(entry) for entry in entries)
    return python, dict(env), launcher or packages_stamp(python), is_relative and cwd


def _run_cold(request: Request, worker: WorkerProcess, callbacks: RunCallbacks) -> Results:
    try:
        results = RunMonitor(worker, request, callbacks).follow()
    finally:
        worker.kill()
    assert isinstance(results, Results)
    return results
