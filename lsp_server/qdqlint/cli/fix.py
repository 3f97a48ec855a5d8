"""Search for the cheapest edit of the config that reaches a target, verify it, and write it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from qdqlint.cli import running
from qdqlint.printable import printable
from qdqlint.report.installed import is_installed
from qdqlint.source.edits import FileEdit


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
    parser.add_argument(
        "--verify-to-end", action="store_true", help="run the whole edited script before the edit is written"
    )


def run(options: argparse.Namespace) -> int:
    # Every command loads this file, and `check` must start quickly.
    from qdqlint.session.fixing.fixer import REST_NOT_RUN, CannotFixError, Fixer, bring_up_to_date, goal_of

    running.check_target(options.target_metric if options.target_sqnr is None else options.target_sqnr)
    with running.open_session(options, reruns=True) as session:
        fixer = None
        try:
            with running.progress_bar() as callbacks:
                bring_up_to_date(session, callbacks, anew=options.no_cache)
                goal = goal_of(session.settings, options.target_sqnr, options.target_metric)
                result = (fixer := Fixer(session, goal, callbacks)).search()
                if options.verify_to_end and result.reached and result.edits:
                    fixer.verify_to_end()
        except KeyboardInterrupt:
            if best := fixer and fixer.best_so_far():
                print(
                    "Interrupted, so nothing was changed. The best so far:", *best, sep="\n", file=sys.stderr
                )
            raise
        except CannotFixError as error:
            raise running.UsageError(printable(str(error))) from None

    # With --diff, stdout is a patch and nothing else.
    stream = sys.stderr if options.diff else sys.stdout
    heading = (
        [] if result.reached else ["The target is out of reach, so nothing was changed. The best found:"]
    )
    print(*heading, *result.summary, sep="\n", file=stream)
    if not result.reached:
        return running.FINDINGS
    if not result.edits:
        print("The target is met already, so nothing was changed.", file=stream)
    else:
        rest = "The edited script ran to its end."
        print(rest if options.verify_to_end else f"{REST_NOT_RUN}; `--verify-to-end` runs it.", file=stream)
        deliver(result.edits, as_patch=options.diff)
    return running.CLEAN


def deliver(edits: Sequence[FileEdit], as_patch: bool) -> None:
    from qdqlint.source.saving import NotSavedError, patch, save

    try:
        if as_patch:
            sys.stdout.buffer.write(b"".join(map(patch, edits)))
            return
        if installed := next((edit.path for edit in edits if is_installed(edit.path)), None):
            raise NotSavedError(f"{installed} is part of an installed package")
        save(edits)
    except NotSavedError as error:
        raise running.UsageError(f"{error}, so nothing was written") from None
    for edit in edits:
        print(f"Wrote {printable(os.path.relpath(edit.path))}.")
