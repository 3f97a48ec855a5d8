"""What a run does for itself where no supervisor can: it ends with its parent, and at its limits."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from os import _exit  # The script gets another one.
from typing import NoReturn

from qdqlint.report import Failure
from qdqlint.report.messages import Request
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.channel import Channel
from qdqlint.worker.limits import Limits

_PR_SET_PDEATHSIG = 1


def end_process_group() -> NoReturn:
    """Exits without unwinding, so that no `finally` block or exit handler of the script runs."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if os.name == "posix" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    _exit(0)


def die_with_parent() -> None:
    """The kernel's help, for a script that never lets go of the interpreter lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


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
