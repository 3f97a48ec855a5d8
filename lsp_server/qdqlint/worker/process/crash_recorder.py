"""What a supervised run leaves behind for its supervisor, however it ends.

Its stacks are written by `faulthandler`, which needs neither the interpreter lock nor a sound heap.
"""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import mmap
import os
import signal
import tempfile
from collections.abc import Iterator

from qdqlint.report import Failure, Location
from qdqlint.report.crashes import describe_death, signal_name, stacks_in
from qdqlint.worker.capture import blame, descriptors
from qdqlint.worker.capture.usercode import is_user_file, real_path
from qdqlint.worker.process import host

_CHEAPER = "The settings `batches` and `measures` make that cheaper."


class CrashRecorder:
    """Tells where a run was when it died. Made before the fork, so that both sides hold it."""

    def __init__(self) -> None:
        self._dump = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._is_measuring = mmap.mmap(-1, 1)

    def start(self) -> None:
        descriptors.reserve(self._dump.fileno())
        faulthandler.enable(self._dump)
        faulthandler.register(host.stop_signal(), self._dump, chain=True)
        os.register_at_fork(after_in_child=lambda: faulthandler.enable(2))  # Their crashes are not the run's.

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        before, self._is_measuring[0] = self._is_measuring[0], True
        try:
            yield
        finally:
            self._is_measuring[0] = before

    def located(self, limit: Failure) -> Failure:
        """Adds to a limit's failure the line at which the run was stopped."""
        dump = self._read()
        remark = f" qdqlint was measuring at the time. {_CHEAPER}" * self._is_measuring[0]
        return dataclasses.replace(
            limit, message=limit.message + remark, location=_user_line(stacks_in(dump)), traceback=dump
        )

    def explain(self, code: int) -> Failure | None:
        """None where the recorder knows no more than the exit status says."""
        dump = self._read()
        if dump:
            with contextlib.suppress(OSError):
                os.write(2, dump.encode())
        stacks = stacks_in(dump)
        is_measuring = bool(self._is_measuring[0])
        if blame.is_ours((each.path for each in stacks[0]), is_measuring) if stacks else is_measuring:
            what = f"was killed by {signal_name(-code)}" if code < 0 else f"ended with status {code}"
            what = f"its process {what} while qdqlint's own code ran."
            if code == -signal.SIGKILL:
                what += f" Memory may have run out. {_CHEAPER}"
            return blame.own_failure(what, dump)
        return Failure("crashed", describe_death(code), _user_line(stacks), dump) if stacks else None

    def close(self) -> None:
        self._dump.close()
        self._is_measuring.close()

    def _read(self) -> str:
        self._dump.seek(0)
        return self._dump.read().decode(errors="replace")


def _user_line(stacks: list[list[Location]]) -> Location | None:
    own = (frame for stack in stacks for frame in stack if is_user_file(frame.path))
    return next((Location(real_path(frame.path), frame.line) for frame in own), None)
