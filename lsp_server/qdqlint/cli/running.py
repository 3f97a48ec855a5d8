"""What the commands that run a script share: their arguments, their session and their progress bar."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from qdqlint import settings as configuration
from qdqlint.cli.progress_lines import ProgressLines
from qdqlint.session.cache import Cache
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.remote.launcher import is_a_rank, launcher_of
from qdqlint.session.remote.paths import to_remote
from qdqlint.session.session import Session
from qdqlint.session.target import Target
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings

CLEAN, FINDINGS, CANNOT_ANALYZE, INTERRUPTED = 0, 1, 2, 130


class UsageError(Exception):
    """A command cannot do its work. The message goes to stderr, and the exit status is 2."""


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Whatever follows `--` is passed to the script."
    parser.add_argument("script", nargs="?", metavar="SCRIPT", help="the quantization script, unmodified")
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as `python -m` does")
    parser.add_argument(
        "--profile", metavar="NAME", help="a profile from the settings, which may name the script"
    )
    parser.add_argument("--python", metavar="PATH", help="the interpreter that has the script's packages")
    parser.add_argument("--timeout", type=float, metavar="S", help="stop a run after this many seconds")
    parser.add_argument(
        "--batches",
        type=lambda word: int(word) if word.removeprefix("-").isdecimal() else word,
        metavar="N",
        help="compare on at most this many batches, or on `all`",
    )
    parser.add_argument(
        "--weight-formats",
        metavar="NAMES",
        help="the only formats that a fix may give a weight, as in int4-g32,int8-channel; '' for all",
    )
    parser.add_argument(
        "--launcher", metavar="COMMAND", help="start the worker through this, such as 'ssh host'; '' for none"
    )
    parser.add_argument(
        "--path-map", action="append", metavar="LOCAL=REMOTE", help="where a folder is on the launcher's side"
    )
    parser.add_argument(
        "--torchrun", metavar="ARGS", help="analyze on every rank, as in --torchrun='--nproc-per-node 2'"
    )
    parser.add_argument(
        "--allow-writes",
        action="store_true",
        default=None,
        help="let the runs that qdqlint starts itself change your files",
    )
    parser.add_argument("--no-cache", action="store_true", help="run the script even if nothing has changed")
    parser.set_defaults(until="end", dump=None)  # Only some commands have these flags.


@contextlib.contextmanager
def open_session(options: argparse.Namespace, reruns: bool = False) -> Iterator[Session]:
    """`reruns` says that the script will run more than once, which makes a warm worker worth its while."""
    if options.profile and not (options.script or options.module):
        profile = configuration.load(Path.cwd() / "any.py").profiles.get(options.profile)
        options.script = profile.script if profile else None
    if bool(options.script) == bool(options.module):
        raise UsageError("give either a SCRIPT or -m MODULE, or a profile that names a script")
    if options.script and not os.path.isfile(options.script):
        raise UsageError(f"{options.script} is not a file")
    cwd = os.getcwd()
    target = Target.of_module(options.module, cwd) if options.module else Target.of_script(options.script)
    flags = {
        "python": options.python,
        "timeout-s": options.timeout,
        "batches": options.batches,
        "weight-formats": _names(options.weight_formats),
        "allow-writes": options.allow_writes,
        "args": options.script_args,
        "launcher": _words(options.launcher, "--launcher"),
        "path-map": options.path_map and dict(map(_mapping, options.path_map)),
        "torchrun": _words(options.torchrun, "--torchrun"),
    }
    given = {name: value for name, value in flags.items() if value is not None}
    settings = configuration.load(Path(target.script))
    settings = dataclasses.replace(settings, profile=options.profile or settings.profile)
    settings = settings.for_script(target.script)
    if options.profile and settings.profile != options.profile:
        raise UsageError(f"the profile `{options.profile}` is for another script")
    settings = settings.overridden(given, "the command line", Path(cwd))
    if is_a_rank():
        settings = _for_a_rank(settings, reruns)
    if launcher_of(settings) and settings.path_map and not to_remote(settings.path_map).covers(cwd):
        cwd = os.path.dirname(target.script)  # Ours means nothing over there.
    workers = Workers(warm=reruns)
    try:
        session = Session(target, dataclasses.replace(settings, cwd=settings.cwd or cwd), workers, Cache())
        if is_a_rank() and os.environ["RANK"] != "0":
            _run_as_other_rank(session, options)
        yield session
    finally:
        workers.close()


def check_target(target: float | None) -> None:
    if target is not None and not math.isfinite(target):
        raise UsageError("the target must be a finite number")


def _words(command: str | None, flag: str) -> list[str] | None:
    try:
        return None if command is None else shlex.split(command)
    except ValueError as error:
        raise UsageError(f"{flag} cannot be split into words: {error}") from None


def _names(listed: str | None) -> list[str] | None:
    return None if listed is None else listed.replace(",", " ").split()


def _mapping(pair: str) -> tuple[str, str]:
    local, separator, remote = pair.partition("=/")
    if not separator:
        raise UsageError(f"--path-map must look like LOCAL=/REMOTE, not {pair!r}")
    return local, f"/{remote}"


def _for_a_rank(settings: Settings, reruns: bool) -> Settings:
    """torchrun has started us, so the ranks exist, and we are where the script is meant to run."""
    if reruns:  # The script's process group could not be made again in the same store.
        raise UsageError(
            "this runs the script more than once, so it has to start torchrun itself: "
            "leave `torchrun` out, and give its arguments as --torchrun='--nproc-per-node 2'"
        )
    python = None if launcher_of(settings) else settings.python
    return dataclasses.replace(settings, launcher=(), torchrun=None, python=python)


def _run_as_other_rank(session: Session, options: argparse.Namespace) -> NoReturn:
    """Measures this rank's shard. Rank 0 alone says what came of it, and has the exit status."""
    session.analyze(RunCallbacks(output=_echo), options.until, options.dump and os.path.abspath(options.dump))
    if session.failed and session.failed.failure and session.failed.failure.kind == "environment":
        raise UsageError(session.failed.failure.message)  # The other ranks may never hear of this one.
    sys.exit(CLEAN)


def bring_up_to_date(session: Session, options: argparse.Namespace) -> bool:
    """Returns whether the cache had the answer."""
    if not (options.no_cache or options.dump) and session.is_answered(options.until):
        session.keep_own_streams()
        return True
    with progress_bar() as callbacks:
        session.analyze(callbacks, options.until, options.dump and os.path.abspath(options.dump))
    return False


def view_of(session: Session) -> DiagnosisView:
    assert session.last_report
    return DiagnosisView(Diagnosis(session.last_report, session.settings), on_disk)


def _echo(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # Nobody listens any more, which must not end the script.
        print(text, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[RunCallbacks]:
    """On stderr, below the script's own output. Where that is no terminal, it is a few lines."""
    if not sys.stderr.isatty():
        with contextlib.closing(ProgressLines(_echo)) as lines:
            yield RunCallbacks(lines.progress, lines.output)
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    description = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), description, BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Starting", total=None)

        def show(message: str, fraction: float | None) -> None:
            progress.tasks[0].total = None if fraction is None else 1.0
            progress.update(task, description=message, completed=fraction or 0.0)

        try:
            yield RunCallbacks(show, lambda text: print(text, end="", file=sys.stderr))
        finally:
            sys.stderr.flush()
