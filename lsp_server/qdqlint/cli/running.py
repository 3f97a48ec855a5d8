"""What the commands that run a script share: their arguments, their session and their progress bar."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from qdqlint import settings as configuration
from qdqlint.report.messages import Until
from qdqlint.session.cache import Cache
from qdqlint.session.judgement import Judgement
from qdqlint.session.session import Session, on_disk
from qdqlint.session.target import Target
from qdqlint.session.view import View
from qdqlint.session.workers import Observer, Workers

CLEAN, FINDINGS, CANNOT_ANALYZE = 0, 1, 2


class UsageError(Exception):
    pass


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
    parser.add_argument("--no-cache", action="store_true", help="run the script even if nothing has changed")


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
        "args": options.script_args,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    settings = configuration.load(Path(target.script))
    settings = dataclasses.replace(settings, profile=options.profile or settings.profile).for_script(
        target.script
    )
    if options.profile and settings.profile != options.profile:
        raise UsageError(f"the profile `{options.profile}` is for another script")
    settings = settings.overridden(given, "the command line", Path(cwd))
    workers = Workers(warm=reruns)
    try:
        yield Session(target, dataclasses.replace(settings, cwd=settings.cwd or cwd), workers, Cache())
    finally:
        workers.close()


def bring_up_to_date(session: Session, options: argparse.Namespace, until: Until = "end") -> bool:
    """Returns whether the cache had the answer."""
    if not options.no_cache and session.is_answered(until):
        return True
    with progress_bar() as observer:
        session.analyze(observer, until)
    return False


def view_of(session: Session) -> View:
    report = session.failed or (session.record and session.record.report)
    assert report
    return View(Judgement(report, session.settings), on_disk)


@contextlib.contextmanager
def progress_bar() -> Iterator[Observer]:
    """On stderr, below the script's own output. Where that is no terminal, each stage gets one line."""
    if not sys.stderr.isatty():
        said: list[str] = []

        def say(message: str, fraction: float | None) -> None:
            if message not in said:
                said.append(message)
                print(f"qdqlint: {message}", file=sys.stderr, flush=True)

        yield Observer(say, lambda text: print(text, end="", file=sys.stderr, flush=True))
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Starting", total=None)

        def show(message: str, fraction: float | None) -> None:
            progress.tasks[0].total = None if fraction is None else 1.0
            progress.update(task, description=message, completed=fraction or 0.0)

        yield Observer(show, lambda text: print(text, end="", file=sys.stderr))
        sys.stderr.flush()
