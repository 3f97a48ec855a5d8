"""Runs a script in a forked child, holds it to its limits, and sees to it that all that it starts ends."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import sys
import time
from collections.abc import Iterator

from qdqlint.report import Failure
from qdqlint.report.messages import FrameSplitter, Request, Started
from qdqlint.worker.process import host
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.run_limits import RunLimits

_STACK_DUMP_S = 1.0


def fork(request: Request, channel: Channel, leads: bool) -> Channel | SupervisedChild:
    """Returns in the child with its channel, and in the parent once the child is gone."""
    from_parent, to_child = os.pipe()
    frames, frames_end = os.pipe()
    sys.stdout.flush()
    if request.warm:
        gc.freeze()  # Or the child's collector would copy every page that the libraries occupy.
    host.adopt_orphans()
    started_by_libraries = host.children()
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        host.die_with_parent()
        channel.close()
        os.close(to_child)
        os.close(frames)
        return Channel(from_parent, frames_end, channel.msgpack)
    with contextlib.suppress(OSError):  # The child may have been first.
        os.setpgid(pid, pid)
    os.close(from_parent)
    os.close(frames_end)
    # Ranks hold their own limits, so that they agree on which one to name.
    child = SupervisedChild(pid, None if request.is_rank else RunLimits(request, pid))
    with _deferring_signals() as signals:
        try:
            channel.send(Started(pid, tuple(map(os.path.realpath, request.folders)), leads))
            child.relay(frames, channel, signals)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            if child.code is None:
                os.kill(pid, signal.SIGKILL)  # It may have joined another group.
                os.waitpid(pid, 0)
            host.end_descendants(spared=started_by_libraries)
            os.close(to_child)
            os.close(frames)
    return child


@contextlib.contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """These are how the session, sshd, Slurm and torchrun end what they started. We clean up first."""
    numbers, received = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT), list[int]()
    handlers = [signal.signal(number, lambda number, frame: received.append(number)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
    if received:
        sys.exit(128 + received[0])


class SupervisedChild:
    """The process of a run as its supervisor sees it, and how it ended."""

    def __init__(self, pid: int, limits: RunLimits | None) -> None:
        self._pid = pid
        self._limits = limits
        self.code: int | None = None
        """Stays None if the run was cancelled."""
        self.exceeded: Failure | None = None
        """The limit at which it was stopped."""

    def relay(self, source: int, channel: Channel, signals: list[int]) -> None:
        """Only whole frames are passed on, so a child that dies in mid-frame cannot garble the channel."""
        frames = FrameSplitter()
        watched = [source, channel.incoming]
        deadline = float("inf")
        while not (channel.has_message or signals or time.monotonic() > deadline):
            self._reap()  # The end of the pipe is no sign of the child's: its own children hold it open.
            if self.code is None and self._limits and not self.exceeded:
                self.exceeded = self._limits.exceeded()
                if self.exceeded:
                    os.kill(self._pid, host.stop_signal())
                    deadline = time.monotonic() + _STACK_DUMP_S
            ready = select.select(watched, [], [], 0.02 if self.code is None else 0)[0]
            if channel.incoming in ready or (self.code is not None and not ready):
                break
            if ready:
                data = os.read(source, 1 << 16)
                if not data:
                    watched.remove(source)
                for frame in frames.feed(data):
                    channel.write(frame)

    def _reap(self) -> None:
        """Also the orphans that have come to us, which the script may be waiting to see go."""
        while self.code is None and (state := os.waitpid(-1, os.WNOHANG))[0]:
            if state[0] == self._pid:
                self.code = os.waitstatus_to_exitcode(state[1])
