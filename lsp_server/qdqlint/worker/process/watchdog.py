"""What a run does for itself where no supervisor can: it ends with its parent, and at its limits."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

from qdqlint.report import Failure
from qdqlint.report.messages import Aborted, Request
from qdqlint.worker.capture.usercode import main_thread_frame, user_location
from qdqlint.worker.process import host
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.crash_recorder import CrashRecorder
from qdqlint.worker.process.run_limits import RunLimits


def start(
    request: Request,
    channel: Channel,
    recorder: CrashRecorder | None,
    abort_ranks: Callable[[Failure], NoReturn] | None,
) -> None:
    """Where a supervisor can do it all, the script meets no thread of ours."""

    def end_on_cancel() -> None:
        with contextlib.suppress(OSError):
            channel.receive()
        host.end_process_group()

    def hold(limits: RunLimits) -> None:
        while not (failure := limits.exceeded()):
            time.sleep(0.1)
        frame = main_thread_frame()
        failure = dataclasses.replace(failure, location=frame and user_location(frame))
        if abort_ranks:
            abort_ranks(failure)
        channel.send(Aborted(failure))
        host.end_process_group()

    if recorder:
        recorder.start()
    else:
        faulthandler.enable(2)  # The session reads the line of a crash from this.
    if not recorder or not host.can_follow_descendants():
        _in_thread("cancel", end_on_cancel)
    if abort_ranks or not recorder:
        _in_thread("limits", partial(hold, RunLimits(request, os.getpid())))


@contextlib.contextmanager
def ending_on_hangup(channel: Channel) -> Iterator[None]:
    """For work that may take long and precedes a fork, so that its thread must be gone afterwards."""
    over, over_end = os.pipe()
    lines = select.poll()
    lines.register(over, select.POLLIN)
    lines.register(channel.incoming, select.POLLHUP)

    def listen() -> None:
        if channel.incoming in dict(lines.poll()):
            host.end_process_group()

    listener = _in_thread("hangup", listen)
    try:
        yield
    finally:
        os.write(over_end, b".")
        listener.join()
        os.close(over)
        os.close(over_end)


def _in_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"qdqlint {name}", daemon=True)
    thread.start()
    return thread
