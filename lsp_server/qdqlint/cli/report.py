"""Run a quantization script, and write its results as one HTML page."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from qdqlint.cli import running, verifying
from qdqlint.cli.fix_command import FixCommand
from qdqlint.printable import printable
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.session import Session
from qdqlint.source.files import write_atomically

if TYPE_CHECKING:
    from qdqlint.page.subject import Subject


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_script_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default="report.html", metavar="FILE", help="default: report.html"
    )
    parser.add_argument(
        "--target-sqnr",
        type=float,
        metavar="DB",
        help="also search for a config that reaches this output SQNR, and plot it; nothing is edited",
    )
    verifying.add_flag(parser)


def run(options: argparse.Namespace) -> int:
    from qdqlint.page.render import render  # Every command loads this file, and `check` must start quickly.

    running.check_target(target := options.target_sqnr)
    _check_destination(options.output)
    with running.open_session(options, reruns=target is not None or options.verify_fixes) as session:
        running.bring_up_to_date(session, options)
        failure = session.last_report.failure if session.last_report else None
        problem = failure and failure.message
        if target is not None and not problem:
            problem = _search(session, target)
        _write(options.output, render(_subject(session, options)))
    print(f"Wrote {options.output}.")
    if problem:
        raise running.UsageError(printable(problem))
    return running.CLEAN


def _subject(session: Session, options: argparse.Namespace) -> Subject:
    """A run that gave no results is shown above the last one that did."""
    from qdqlint.page.subject import Subject
    from qdqlint.session.fixing.choices import choices_for

    latest, record = running.view_of(session), session.record
    if not record:
        return Subject(latest, failure=latest)
    if session.failed:
        view = DiagnosisView(Diagnosis(record.report, session.settings), on_disk)
        return Subject(view, record, session.staleness() or "the last run failed", failure=latest)
    stale, offers = session.staleness() if record.report.conversions else None, Offers(session, latest)
    if options.verify_fixes and offers.is_current:
        verifying.verify_fixes(latest, offers)
    choices = [choices_for(session, latest, offers, index) for index in range(len(record.report.conversions))]
    return Subject(latest, record, stale, latest, choices, fix_command=FixCommand(options).with_goal)


def _check_destination(path: Path) -> None:
    """Before the run, which may take an hour."""
    if not path.parent.is_dir():
        raise running.UsageError(f"{path} cannot be written: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise running.UsageError(f"{path} cannot be written: it is not a regular file")
    if path.suffix == ".py":
        raise running.UsageError(f"{path} is a Python file; -o names the page to write")


def _search(session: Session, target_sqnr_db: float) -> str | None:
    """Returns why it could not start."""
    from qdqlint.session.fixing.fixer import CannotFixError, Fixer, goal_of

    try:
        with running.progress_bar() as callbacks:
            result = Fixer(session, goal_of(session.settings, target_sqnr_db, None), callbacks).search()
    except CannotFixError as error:
        return f"there is no search to show: {error}"
    if result.reached and not result.edits:
        print("The target is met already, so there was nothing to search for.", file=sys.stderr)
    else:
        heading = "The search reached the target:" if result.reached else "The target is out of reach:"
        print(heading, *result.summary, sep="\n", file=sys.stderr)
    return None


def _write(path: Path, page: str) -> None:
    is_new = not path.exists()
    try:
        write_atomically(path, page.encode())
        if is_new:  # A temporary file is private, but a report is made to be passed on.
            os.umask(umask := os.umask(0o077))
            path.chmod(0o666 & ~umask)
    except OSError as error:
        raise running.UsageError(f"{path} could not be written: {error.strerror}") from None
