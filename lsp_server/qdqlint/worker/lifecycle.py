"""A worker's life. A cold one runs one script; a warm one holds the libraries and forks for each run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import sys
from collections.abc import Iterator

from qdqlint.report import Failure
from qdqlint.report.messages import Aborted, Exited, NeedsColdStart, Request, Started
from qdqlint.worker import preload, supervisor, threadpools, watchdog
from qdqlint.worker.backends import watch_backends
from qdqlint.worker.blackbox import BlackBox
from qdqlint.worker.capture import blame
from qdqlint.worker.channel import Channel
from qdqlint.worker.flows import watch_libraries
from qdqlint.worker.job import Job
from qdqlint.worker.ranks.board import Seat
from qdqlint.worker.ranks.will import Will
from qdqlint.worker.shutdown import exit_quickly
from qdqlint.worker.torchrun import Recipe, run_ranks


def serve(channel: Channel, recipe: Recipe) -> None:
    with _owning_up(channel):
        _serve(channel, recipe)


@contextlib.contextmanager
def _owning_up(channel: Channel) -> Iterator[None]:
    """The script's errors never come this far."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # The session's end was the reason.
            channel.send(Aborted(blame.own_error(error)))
        watchdog.end_process_group()


def _serve(channel: Channel, recipe: Recipe) -> None:
    watch_libraries()
    watch_backends()
    packages = preload.packages_stamp()
    idle_s: float | None = None
    while request := _next_request(channel, idle_s):
        idle_s = request.idle_s
        request = dataclasses.replace(request, cwd=os.path.expanduser(request.cwd))
        if obstacle := _obstacle(request):
            channel.send(Aborted(Failure("environment", obstacle)))
            channel.send(Exited(1))
        elif request.torchrun is not None:
            channel.send(Exited(run_ranks(request, channel, recipe)))
        elif not request.is_supervised and sys.platform != "linux":  # There a fork is safe, and cheap.
            channel.send(Started(os.getpid()))
            Job(request, channel).run()
            return
        elif request.warm and preload.packages_stamp() != packages:
            channel.send(NeedsColdStart("the installed packages changed", is_outdated=True))
            return
        elif request.warm and (obstacle := preload.load(request, channel)):
            channel.send(NeedsColdStart(obstacle))
            return
        else:
            will = Will(Seat.from_environment()) if request.is_rank else None
            if child_channel := supervisor.fork(request, channel, box := BlackBox(), will):
                with _owning_up(child_channel):
                    threadpools.after_fork()
                    Job(request, child_channel, box, will).run()
                if request.warm:
                    exit_quickly()
                return


def _next_request(channel: Channel, idle_s: float | None) -> Request | None:
    while True:
        if os.name == "posix" and not (
            channel.has_message or select.select([channel.incoming], [], [], idle_s)[0]
        ):
            return None
        try:
            message = channel.receive()
        except ConnectionError:
            return None
        if message is None or isinstance(message, Request):
            return message


def _obstacle(request: Request) -> str | None:
    if request.is_supervised and not hasattr(os, "fork"):
        return "Ranks and launchers need Linux or macOS on the machine that runs the script."
    if request.is_remote and not (request.module or os.path.isfile(request.script)):
        return f"The launcher's side has no file {request.script}. Copy it there, or correct `path-map`."
    if request.is_remote and not os.path.isdir(request.cwd):
        return f"The launcher's side has no folder {request.cwd} (the `cwd` and `path-map` settings)."
    return None
