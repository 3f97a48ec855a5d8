"""A worker's life. A cold one runs one script; a warm one holds the libraries and forks for each run."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import sys

from qdqlint.report.messages import Exited, Frames, NeedsColdStart, Request, Started
from qdqlint.worker import preload
from qdqlint.worker.backends import watch_backends
from qdqlint.worker.channel import Channel
from qdqlint.worker.flows import watch_libraries
from qdqlint.worker.job import Job
from qdqlint.worker.shutdown import exit_quickly
from qdqlint.worker.watchdog import die_with_parent

_IDLE_S = 600


def serve(channel: Channel) -> None:
    watch_libraries()
    watch_backends()
    while request := _next_request(channel):
        if not request.warm:
            channel.send(Started(os.getpid()))
            Job(request, channel).run()
            return
        if obstacle := preload.load(request):
            channel.send(NeedsColdStart(obstacle))
            return
        if child_channel := _fork(channel):
            Job(request, child_channel).run()
            exit_quickly()


def _next_request(channel: Channel) -> Request | None:
    while True:
        if os.name == "posix" and not (
            channel.has_message or select.select([channel.incoming], [], [], _IDLE_S)[0]
        ):
            return None
        message = channel.receive()
        if message is None or isinstance(message, Request):
            return message


def _fork(channel: Channel) -> Channel | None:
    """Returns in the child with its channel, and in the parent once the child is gone."""
    lifeline, lifeline_end = os.pipe()
    frames, frames_end = os.pipe()
    sys.stdout.flush()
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
    try:
        channel.send(Started(pid))
        _relay(pid, frames, channel)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(lifeline_end)
        os.close(frames)
    channel.send(Exited(code))
    return None


def _relay(pid: int, source: int, channel: Channel) -> None:
    """Passes on whole frames only, so that a child that dies in mid-frame cannot garble the channel."""
    frames = Frames()
    watched = [source, channel.incoming]
    while not channel.has_message:
        # The end of the pipe is no sign of the child's: its own children hold it open.
        exited = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        ready = select.select(watched, [], [], 0 if exited else 0.02)[0]
        if channel.incoming in ready or (exited and not ready):
            return
        if ready:
            data = os.read(source, 1 << 16)
            if not data:
                watched.remove(source)
            for frame in frames.feed(data):
                channel.send_frame(frame)
