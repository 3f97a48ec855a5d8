"""Ends a run, with every process that it started, when its parent is gone or it passes a limit."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from qdqlint.report import Failure, Location
from qdqlint.report.messages import Aborted, Request
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.channel import Channel

_PR_SET_PDEATHSIG = 1
_DEFAULT_MEMORY_SHARE = 0.9


def end_process_group() -> NoReturn:
    """Exits without unwinding, so that no `finally` block or exit handler of the script runs."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if os.name == "posix" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def die_with_parent() -> None:
    """The kernel's help, for a script that never lets go of the interpreter lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def start(request: Request, channel: Channel, give_up: Callable[[Failure], None] | None = None) -> None:
    """`give_up` ends the run in our place."""

    def abort(failure: Failure) -> None:
        channel.send(Aborted(failure))
        end_process_group()

    limits = (request, give_up or abort)
    threading.Thread(target=_await_cancel, args=(channel,), name="qdqlint lifeline", daemon=True).start()
    threading.Thread(target=_hold_limits, args=limits, name="qdqlint limits", daemon=True).start()


def _await_cancel(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        channel.receive()
    end_process_group()


def _hold_limits(request: Request, abort: Callable[[Failure], None]) -> None:
    deadline = time.monotonic() + request.timeout_s
    limit_mb = request.memory_limit_mb or _default_limit_mb()
    while True:
        time.sleep(0.1)
        if time.monotonic() > deadline:
            message = f"The run was stopped here after {request.timeout_s:g} s (the `timeout-s` setting)."
            abort(Failure("timed out", message, _script_location()))
        if limit_mb and _resident_mb() > limit_mb:
            message = (
                f"The run was stopped here for using over {limit_mb} MB (the `memory-limit-mb` setting)."
            )
            abort(Failure("crashed", message, _script_location()))


def _script_location() -> Location | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and user_location(frame)


def _default_limit_mb() -> int | None:
    if sys.platform != "linux":
        return None
    return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * _DEFAULT_MEMORY_SHARE) >> 20


def _resident_mb() -> int:
    """Without mapped files. An address-space limit would not do: CUDA reserves terabytes."""
    try:
        with open("/proc/self/statm", "rb") as file:
            _, resident, shared = map(int, file.read().split()[:3])
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") >> 20
