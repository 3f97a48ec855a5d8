"""Runs a script in a forked child with a process group of its own, and sees to it that the group ends."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import sys
from collections.abc import Iterator

from qdqlint.report.messages import Exited, Frames, Request, Started
from qdqlint.worker.channel import Channel
from qdqlint.worker.ranks.will import Will
from qdqlint.worker.watchdog import die_with_parent


def fork(request: Request, channel: Channel, will: Will | None) -> Channel | None:
    """Returns in the child with its channel, and in the parent once the child is gone."""
    lifeline, lifeline_end = os.pipe()
    frames, frames_end = os.pipe()
    sys.stdout.flush()
    if request.warm:
        gc.freeze()  # Or the child's collector would copy every page that the libraries occupy.
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        die_with_parent()
        channel.close()
        os.close(lifeline_end)
        os.close(frames)
        return Channel(lifeline, frames_end, channel.msgpack)
    with contextlib.suppress(OSError):  # The child may have been first.
        os.setpgid(pid, pid)
    os.close(lifeline)
    os.close(frames_end)
    code = None
    try:
        with _unwinding_on_signals():
            folders = tuple(map(os.path.realpath, request.folders))
            channel.send(Started(pid, folders, leads=not will or will.seat.leads))
            code = _relay(pid, frames, channel)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        if code is None:
            os.waitpid(pid, 0)
        os.close(lifeline_end)
        os.close(frames)
    if will and code is not None:
        will.execute(code, request.project, channel)
    with contextlib.suppress(ConnectionError):  # The session's end was the reason.
        channel.send(Exited(-signal.SIGKILL if code is None else code))
    return None


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """These are how sshd, Slurm and torchrun end what they started."""
    numbers = (signal.SIGTERM, signal.SIGHUP)
    handlers = [signal.signal(number, lambda number, frame: sys.exit(128 + number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)


def _relay(pid: int, source: int, channel: Channel) -> int | None:
    """Returns the child's exit status, or None if the session called the run off.

    Only whole frames are passed on, so that a child that dies in mid-frame cannot garble the channel.
    """
    frames = Frames()
    watched = [source, channel.incoming]
    code = None
    while not channel.has_message:
        # The end of the pipe is no sign of the child's: its own children hold it open.
        if code is None and (state := os.waitpid(pid, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(state[1])
        ready = select.select(watched, [], [], 0.02 if code is None else 0)[0]
        if channel.incoming in ready or (code is not None and not ready):
            break
        if ready:
            data = os.read(source, 1 << 16)
            if not data:
                watched.remove(source)
            for frame in frames.feed(data):
                channel.send_frame(frame)
    return code
