"""Search for the cheapest edit of the config that reaches a target, verify it, and write it."""

from __future__ import annotations

import argparse
import difflib
import math
import os
import sys

from qdqlint.cli import running
from qdqlint.source.edits import FileEdit
from qdqlint.source.files import read_source, write_source


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_script_arguments(parser)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "--target-sqnr", type=float, metavar="DB", help="the least SQNR of the model's output"
    )
    target.add_argument(
        "--target-metric",
        type=float,
        metavar="VALUE",
        help="the value that the `metric` setting must reach; without one, top-1 agreement from 0 to 1",
    )
    parser.add_argument("--diff", action="store_true", help="print the edit instead of writing it")


def run(options: argparse.Namespace) -> int:
    # Every command loads this file, and `check` must start quickly.
    from qdqlint.session.fixing import CannotFixError, Fixer, goal_of

    if not math.isfinite(options.target_metric if options.target_sqnr is None else options.target_sqnr):
        raise running.UsageError("the target must be a finite number")
    with running.open_session(options, reruns=True) as session:
        running.bring_up_to_date(session, options)
        if failure := running.view_of(session).report.failure:
            where = f"{failure.location.path}:{failure.location.line}: " if failure.location else ""
            raise running.UsageError(f"{where}{failure.message}")
        try:
            with running.progress_bar() as observer:
                goal = goal_of(session.settings, options.target_sqnr, options.target_metric)
                outcome = Fixer(session, goal, observer).search()
        except CannotFixError as error:
            raise running.UsageError(str(error)) from None

    # With --diff, stdout is a patch and nothing else.
    account = sys.stderr if options.diff else sys.stdout
    if not outcome.reached:
        print(
            "The target is out of reach, so nothing was changed. The best found:",
            *outcome.summary,
            sep="\n",
            file=account,
        )
        return running.FINDINGS
    print(*outcome.summary, sep="\n", file=account)
    if not outcome.edits:
        print("The target is met already, so nothing was changed.", file=account)
    elif options.diff:
        print("".join(map(_patch, outcome.edits)), end="")
    else:
        _write(outcome.edits)
    return running.CLEAN


def _write(edits: list[FileEdit]) -> None:
    for edit in edits:
        if read_source(edit.path) != edit.before:
            raise running.UsageError(f"{edit.path} changed during the search, so nothing was written")
        if not os.access(edit.path, os.W_OK) or {"site-packages", "dist-packages"} & set(
            edit.path.split(os.sep)
        ):
            raise running.UsageError(
                f"{edit.path} is read-only or installed, so nothing was written; try --diff"
            )
    for edit in edits:
        try:
            write_source(edit.path, edit.after)
        except (OSError, UnicodeError) as error:
            raise running.UsageError(f"{edit.path} could not be written, and is unchanged: {error}") from None
        print(f"Wrote {os.path.relpath(edit.path)}.")


def _patch(edit: FileEdit) -> str:
    def lines(text: str) -> list[str]:
        *whole, rest = text.split("\n")
        return [f"{line}\n" for line in whole] + [f"{rest}\n\\ No newline at end of file\n"] * bool(rest)

    name = os.path.relpath(edit.path).replace(os.sep, "/")
    return "".join(difflib.unified_diff(lines(edit.before), lines(edit.after), f"a/{name}", f"b/{name}"))
