"""Follows one request to one worker, until it has ended in one way or another."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qdqlint.report import Failure, Report
from qdqlint.report.crashes import explain_exit, explain_launcher_exit, explain_torchrun_exit
from qdqlint.report.messages import (
    Aborted,
    Cancel,
    Exited,
    Message,
    NeedsColdStart,
    Progress,
    Request,
    Results,
    RunMetadata,
    Started,
)
from qdqlint.session.remote import paths
from qdqlint.session.workers import host
from qdqlint.session.workers.process import WorkerProcess
from qdqlint.session.workers.time_left import StageClock

_GRACE_S = 3.0
"""How long the worker has to end a run itself, which lets it say where the script was."""
_SHUTDOWN_S = 30.0


class CancelledError(Exception):
    """The run was ended because `RunCallbacks.cancelled` was set."""


@dataclass
class RunCallbacks:
    """How a caller hears of a run, and cancels it. The callbacks may come from any thread."""

    progress: Callable[[str, float | None], None] = lambda message, fraction: None
    output: Callable[[str], None] = lambda text: None
    results: Callable[[Results], None] = lambda results: None
    cancelled: threading.Event = field(default_factory=threading.Event)


class RunMonitor:
    """Sends one request to a worker, and turns whatever happens next into results."""

    def __init__(
        self, worker: WorkerProcess, request: Request, callbacks: RunCallbacks, is_ready: bool = False
    ) -> None:
        """A worker that `is_ready` has its libraries, and is worth a moment's wait if we cancel early."""
        self._is_ready = is_ready
        self._worker = worker
        self._request = request
        self._callbacks = callbacks
        self._path_map = worker.launcher.path_map if worker.launcher else {}
        self._sent = paths.remote_request(request, self._path_map) if worker.launcher else request
        self._to_local = paths.to_local(self._path_map)
        self._pid: int | None = None
        self._failure: Failure | None = None

    @property
    def was_never_taken(self) -> bool:
        return self._pid is None and not self._failure and not self._worker.is_alive

    def follow(self) -> Results | NeedsColdStart:
        worker, request, callbacks = self._worker, self._request, self._callbacks
        worker.listen(lambda text: callbacks.output(self._to_local.text(text) if worker.launcher else text))
        worker.send(self._sent)
        callbacks.progress(
            f"Starting `{worker.launcher}`" if worker.launcher else "Importing libraries", None
        )
        results = Results(Report(request.script), RunMetadata())
        clock = StageClock(callbacks.progress)
        refusal: NeedsColdStart | None = None
        deadline = time.monotonic() + max(request.timeout_s, 600.0)
        try:
            while not isinstance(message := self._receive(), Exited):
                if callbacks.cancelled.is_set():
                    raise CancelledError
                if time.monotonic() > deadline:
                    limit = f"The run was stopped after {request.timeout_s:g} s (the `timeout-s` setting)."
                    self._failure = self._failure or Failure("timed out", limit)
                    self._end()
                    break
                match message:
                    case Started():
                        self._pid, deadline = message.pid, time.monotonic() + request.timeout_s + _GRACE_S
                        self._to_local = paths.to_local(self._path_map, message.real_folders)
                    case Progress():
                        clock.report(message.message, message.fraction)
                    case Results():
                        callbacks.results(results := message)
                        if results.final:
                            deadline = min(deadline, time.monotonic() + _SHUTDOWN_S)
                    case Aborted():
                        self._failure = self._failure or message.failure
                    case NeedsColdStart(is_worker_kept=True):
                        refusal = message
                    case NeedsColdStart():
                        self._end()
                        return message
        except BaseException:
            self._end()
            raise
        finally:
            if self._pid and not worker.is_alive:
                worker.kill_run(self._pid)
        if refusal or results.final:
            return refusal or results
        failure = self._failure or self._explain(message)
        return dataclasses.replace(results, report=dataclasses.replace(results.report, failure=failure))

    def _receive(self) -> Message | None:
        message = self._worker.receive(0.05)
        if not self._worker.launcher or not isinstance(message, Results | Aborted):
            return message
        if isinstance(message, Aborted) and not message.failure.location:
            return message  # What it says about the launcher's side is in that side's terms.
        local: Message = self._to_local.data(message)
        here = self._request.script
        if isinstance(local, Results) and not self._request.module and local.report.script != here:
            local = paths.PathTranslation([(local.report.script, here)]).data(local)  # It is a link.
        return local

    def _explain(self, message: Message | None) -> Failure:
        assert isinstance(message, Exited)
        time.sleep(0.1)  # Its last output is on another pipe.
        worker, started = self._worker, self._pid is not None
        if worker.launcher and not worker.is_alive:
            return explain_launcher_exit(str(worker.launcher), message.code, worker.output_tail, started)
        output = self._to_local.text(worker.output_tail)
        if self._request.torchrun is not None and not started and worker.is_alive:
            return explain_torchrun_exit(message.code, output)
        return explain_exit(message.code, output, self._request.project, started)

    def _end(self) -> None:
        """Ends the run, and keeps a warm worker if it answers."""
        is_heard = self._sent.is_supervised or host.has_process_groups()  # Else it could end only itself.
        if is_heard and (self._pid or self._is_ready or self._sent.torchrun is not None):
            self._worker.send(Cancel())
            deadline = time.monotonic() + _GRACE_S
            while time.monotonic() < deadline:
                if isinstance(self._worker.receive(0.05), Exited):
                    return
            if self._pid:
                self._worker.kill_run(self._pid)
        self._worker.kill()
