"""Our own work in the middle of the script, which must go on whatever happens to us."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from qdqlint.report import Failure
from qdqlint.worker import capture
from qdqlint.worker.capture import blame
from qdqlint.worker.capture.failures import UserCodeError, failure_of
from qdqlint.worker.capture.script import print_to_stderr
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.process.crash_recorder import CrashRecorder
from qdqlint.worker.ranks import collectives

_RECURSION_LIMIT = 3000


class FaultGuard:
    """Keeps an error in our work from reaching the script, and holds the run's `failure`."""

    def __init__(self, recorder: CrashRecorder | None) -> None:
        self._recorder = recorder
        self._lock = threading.RLock()
        self.failure: Failure | None = None
        self.time_s = 0.0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Admits one of the script's threads at a time, and lifts a recursion limit that it has lowered."""
        with self._lock:
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
            try:
                yield
            finally:
                sys.setrecursionlimit(limit)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """For work that runs no model."""
        marked = self._recorder.measuring() if self._recorder else contextlib.nullcontext()
        with self.locked(), marked, capture.paused():
            started_at = time.monotonic()
            try:
                yield
            except Exception as error:
                if _is_from_a_signal(error):
                    cause = failure_of(error)
                    message = f"A signal handler raised while qdqlint was measuring: {cause.message}"
                    self.failure = dataclasses.replace(cause, message=message)
                    raise
                fault, first = blame.own_error(error), self.failure
                print_to_stderr(fault.traceback)
                # Later faults may follow from the first. A copy still shows that something failed just now.
                self.failure = dataclasses.replace(first) if first and first.kind == "internal" else fault
            finally:
                self.time_s += time.monotonic() - started_at

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """For work that runs models. It also sets the script's random state and torch's modes aside."""
        with self.recording():
            from qdqlint.worker.analysis.script_state import script_state_set_aside

            try:
                with script_state_set_aside(), collectives.local_wrappers():
                    yield
            except UserCodeError as error:
                cause = failure_of(error.__cause__ or error, may_be_ours=False)
                location = cause.location or user_location()
                self.failure = dataclasses.replace(cause, message=str(error), location=location)

    def add_script_failure(self, failure: Failure | None) -> None:
        """The script's failure may follow from ours, so it does not hide it."""
        if failure and self.failure and self.failure.kind == "internal":
            if failure.kind != "internal":
                message = (
                    f"{self.failure.message.removesuffix('.')}. Later the script failed: {failure.message}"
                )
                self.failure = dataclasses.replace(self.failure, message=message)
        elif failure:
            self.failure = failure


def _is_from_a_signal(error: Exception) -> bool:
    """Such as the script's own alarm, which goes off in whatever code happens to run."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
