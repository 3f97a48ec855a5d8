"""What a run does for itself where no supervisor can: it ends with its parent, and at its limits."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator

from qdqlint.report import Failure
from qdqlint.report.messages import Request
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.host import end_process_group
from qdqlint.worker.process.limits import Limits


def end_on_cancel(channel: Channel) -> None:
    def listen() -> None:
        with contextlib.suppress(OSError):
            channel.receive()
        end_process_group()

    threading.Thread(target=listen, name="qdqlint lifeline", daemon=True).start()


@contextlib.contextmanager
def ending_on_hangup(channel: Channel) -> Iterator[None]:
    """For work that may take long and precedes a fork, so that its thread must be gone afterwards."""
    over, over_end = os.pipe()
    lines = select.poll()
    lines.register(over, select.POLLIN)
    lines.register(channel.incoming, select.POLLHUP)

    def listen() -> None:
        if channel.incoming in dict(lines.poll()):
            end_process_group()

    listener = threading.Thread(target=listen, name="qdqlint lifeline", daemon=True)
    listener.start()
    try:
        yield
    finally:
        os.write(over_end, b".")
        listener.join()
        os.close(over)
        os.close(over_end)


def hold_limits(request: Request, abort: Callable[[Failure], None]) -> None:
    limits = Limits(request, os.getpid())

    def hold() -> None:
        while not (failure := limits.passed()):
            time.sleep(0.1)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        abort(dataclasses.replace(failure, location=frame and user_location(frame)))

    threading.Thread(target=hold, name="qdqlint limits", daemon=True).start()
