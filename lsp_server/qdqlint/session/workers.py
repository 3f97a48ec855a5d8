"""Runs requests one at a time, in a warm worker where that is safe."""

from __future__ import annotations

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qdqlint.report import Failure, Report
from qdqlint.report.messages import (
    Aborted,
    Cancel,
    Exited,
    NeedsColdStart,
    Progress,
    Receipt,
    Request,
    Results,
    Started,
)
from qdqlint.session.crashes import explain_exit
from qdqlint.session.packages import packages_stamp
from qdqlint.session.process import WorkerProcess, kill_group

_GRACE_S = 3.0
"""How long the worker has to end a run itself, which lets it say where the script was."""
_SHUTDOWN_S = 30.0


class CancelledError(Exception):
    pass


@dataclass
class Observer:
    """Follows a run. The callbacks may come from any thread."""

    progress: Callable[[str, float | None], None] = lambda message, fraction: None
    output: Callable[[str], None] = lambda text: None
    results: Callable[[Results], None] = lambda results: None
    cancelled: threading.Event = field(default_factory=threading.Event)


class Workers:
    def __init__(self, warm: bool = True) -> None:
        self._can_fork = warm and sys.platform == "linux"
        self._warm: tuple[object, WorkerProcess] | None = None
        self._libraries: tuple[str, ...] = ()
        self._cold_scripts: set[str] = set()
        self._running = threading.Lock()

    def run(self, request: Request, python: str, env: Mapping[str, str], observer: Observer) -> Results:
        with self._running:
            try:
                if self._can_fork and request.script not in self._cold_scripts:
                    warm = self._warm_worker(python, env, request.cwd)
                    forked = dataclasses.replace(
                        request, warm=True, preload=request.preload + self._libraries
                    )
                    if results := _follow(warm, forked, observer):
                        self._libraries = results.receipt.libraries
                        return results
                    self._cold_scripts.add(request.script)
                results = _follow(WorkerProcess(python, env, request.cwd), request, observer)
            except OSError as error:
                message = f"Cannot start {python} in {request.cwd}: {error.strerror}"
                message += " (the `python` and `cwd` settings)."
                return Results(Report(request.script, failure=Failure("environment", message)), Receipt())
            assert results
            return results

    def _warm_worker(self, python: str, env: Mapping[str, str], cwd: str) -> WorkerProcess:
        key = (python, dict(env), packages_stamp(python))
        if not self._warm or self._warm[0] != key or not self._warm[1].is_alive:
            self.close()
            # A relative PYTHONPATH is resolved at start-up.
            is_relative = any(
                not os.path.isabs(entry) for entry in env.get("PYTHONPATH", os.sep).split(os.pathsep)
            )
            self._warm = (object() if is_relative else key), WorkerProcess(python, env, cwd)
        return self._warm[1]

    def close(self) -> None:
        if self._warm:
            self._warm[1].kill()
            self._warm, self._libraries = None, ()


def _follow(worker: WorkerProcess, request: Request, observer: Observer) -> Results | None:
    """None if the script cannot run in a warm worker."""
    worker.on_output, worker.output_tail = observer.output, ""
    worker.send(request)
    observer.progress("Importing libraries", None)
    results = Results(Report(request.script), Receipt())
    failure: Failure | None = None
    pid: int | None = None
    deadline = time.monotonic() + max(request.timeout_s, 600.0)
    try:
        while not isinstance(message := worker.receive(0.05), Exited):
            if observer.cancelled.is_set():
                raise CancelledError
            if time.monotonic() > deadline:
                limit = f"The run was stopped after {request.timeout_s:g} s (the `timeout-s` setting)."
                failure = failure or Failure("timed out", limit)
                _end(worker, pid)
                break
            match message:
                case Started():
                    pid, deadline = message.pid, time.monotonic() + request.timeout_s + _GRACE_S
                case Progress():
                    observer.progress(message.message, message.fraction)
                case Results():
                    observer.results(results := message)
                    deadline = min(deadline, time.monotonic() + _SHUTDOWN_S) if results.final else deadline
                case Aborted():
                    failure = message.failure
                case NeedsColdStart():
                    _end(worker, pid)
                    return None
    except BaseException:
        _end(worker, pid)
        raise
    finally:
        if pid and not worker.is_alive:
            kill_group(pid)
    if results.final:
        return results
    if not failure:
        assert isinstance(message, Exited)
        time.sleep(0.1)  # The last words are on another pipe.
        failure = explain_exit(message.code, worker.output_tail, request.project, started=pid is not None)
    return dataclasses.replace(results, report=dataclasses.replace(results.report, failure=failure))


def _end(worker: WorkerProcess, pid: int | None) -> None:
    """Ends the run, and keeps a warm worker if it answers."""
    if pid and pid != worker.pid:
        worker.send(Cancel())
        deadline = time.monotonic() + _GRACE_S
        while time.monotonic() < deadline:
            if isinstance(worker.receive(0.05), Exited):
                return
        kill_group(pid)
    worker.kill()
