"""A worker's life. A cold one runs one script; a warm one holds the libraries and forks for each run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
from collections.abc import Iterator

from qdqlint.report import Failure
from qdqlint.report.messages import Aborted, Exited, NeedsColdStart, Request, Started
from qdqlint.report.scratch import with_scratch
from qdqlint.worker.backends import watch_backends
from qdqlint.worker.capture import blame, state
from qdqlint.worker.capture.kept_file import KeptFile
from qdqlint.worker.capture.usercode import real_path
from qdqlint.worker.flows import watch_libraries, work_ahead
from qdqlint.worker.history import watch_steps
from qdqlint.worker.process import fork_safety, host, import_setup, preload, supervisor
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.crash_recorder import CrashRecorder
from qdqlint.worker.process.huge_pages import prefer_huge_pages
from qdqlint.worker.process.shutdown import exit_quickly
from qdqlint.worker.process.spinning import shorten_spinning
from qdqlint.worker.process.torchrun import WorkerCommand, run_ranks
from qdqlint.worker.protection import redirect
from qdqlint.worker.ranks.death_notifier import RankDeathNotifier
from qdqlint.worker.run.script_run import ScriptRun


def serve(channel: Channel, command: WorkerCommand) -> None:
    with _reporting_own_faults(channel):
        shorten_spinning()
        prefer_huge_pages()
        watch_libraries()
        watch_backends()
        watch_steps()
        packages = preload.packages_stamp()
        idle_s: float | None = None
        while request := _next_request(channel, idle_s):
            idle_s = request.idle_s
            real_path.cache_clear()  # A link may lead elsewhere by now.
            with with_scratch(dataclasses.replace(request, cwd=os.path.expanduser(request.cwd))) as request:
                if not _answer(request, channel, command, packages):
                    return


@contextlib.contextmanager
def _reporting_own_faults(channel: Channel) -> Iterator[None]:
    """The script's errors never come this far."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # The session's end was the reason.
            channel.send(Aborted(blame.own_error(error)))
        host.end_process_group()


def _answer(request: Request, channel: Channel, command: WorkerCommand, packages: str) -> bool:
    """Returns whether this process may take another request."""
    if obstacle := _obstacle(request):
        channel.send(Aborted(Failure("environment", obstacle)))
        channel.send(Exited(1))
    elif request.torchrun is not None:
        channel.send(Exited(run_ranks(request, channel, command)))
    elif not (request.is_supervised or host.can_follow_descendants()):  # A supervisor would add little.
        channel.send(Started(os.getpid()))
        ScriptRun(request, channel).run()
        return False
    elif request.warm and preload.packages_stamp() != packages:
        channel.send(NeedsColdStart("the installed packages changed", is_outdated=True))
        return False
    elif request.warm and import_setup.is_changed_by_script(request):
        reason = "the script sets up its own environment or import path"
        channel.send(NeedsColdStart(reason, is_worker_kept=True))
        channel.send(Exited(0))
    elif request.warm and (obstacle := preload.load(request, channel, _work_ahead)):
        channel.send(NeedsColdStart(obstacle))
        return False
    else:
        return _supervise(request, channel)
    return True


def _work_ahead() -> None:
    """What each run would otherwise do anew."""
    work_ahead()
    redirect.file_functions()


def _supervise(request: Request, channel: Channel) -> bool:
    """Runs the script in a fork, and says how that ended. Returns False in the fork."""
    kept = state().part(KeptFile)
    if request.warm and not (request.depth == "output" and kept.is_open):
        kept.start_anew()  # It serves the trials that follow a run.
    recorder = CrashRecorder()
    notifier = RankDeathNotifier() if request.is_rank else None
    child = supervisor.fork(request, channel, leads=not notifier or notifier.identity.leads)
    if isinstance(child, Channel):
        with _reporting_own_faults(child):
            if request.warm:
                state().part(fork_safety.ThreadPools).after_fork()
            ScriptRun(request, child, recorder, notifier).run()
        if not notifier:  # A rank leaves its process group in the libraries' own teardown.
            exit_quickly(has_imported_libraries=not request.warm)
        return False
    if child.exceeded:
        channel.send(Aborted(recorder.located(child.exceeded)))
    elif child.code is not None and notifier:
        notifier.notify(child.code, recorder, channel)
    elif child.code is not None and (death := recorder.explain(child.code)):
        channel.send(Aborted(death))
    recorder.close()
    channel.send(Exited(-signal.SIGKILL if child.code is None else child.code))
    return True


def _next_request(channel: Channel, idle_s: float | None) -> Request | None:
    while True:
        if not (channel.has_message or host.wait_for_input(channel.incoming, idle_s)):
            return None
        try:
            message = channel.receive()
        except ConnectionError:
            return None
        if message is None or isinstance(message, Request):
            return message


def _obstacle(request: Request) -> str | None:
    if request.is_supervised and not host.can_fork():
        return "Ranks and launchers need Linux or macOS on the machine that runs the script."
    if request.is_remote and not (request.module or os.path.isfile(request.script)):
        return f"The launcher's side has no file {request.script}. Copy it there, or correct `path-map`."
    if request.is_remote and not os.path.isdir(request.cwd):
        return f"The launcher's side has no folder {request.cwd} (the `cwd` and `path-map` settings)."
    return None
