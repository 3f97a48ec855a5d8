"""Plan the best edit of the config for a size or a target, verify it, and write it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qdqlint.cli import running
from qdqlint.printable import printable
from qdqlint.report.installed import is_installed
from qdqlint.source.edits import FileEdit

if TYPE_CHECKING:
    from qdqlint.session.fixing.fixer import FixResult


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_script_arguments(parser)
    parser.add_argument(
        "--target-sqnr", type=float, metavar="DB", help="the least SQNR of the model's output"
    )
    parser.add_argument(
        "--target-metric",
        type=float,
        metavar="VALUE",
        help="the value that the `metric` setting must reach; without one, top-1 agreement from 0 to 1",
    )
    parser.add_argument(
        "--target-kl", type=float, metavar="NATS", help="the most KL divergence of a language model"
    )
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        help="the largest packed size, as 12MB, +5%% or 4.5bits; without a target, about the present one",
    )
    parser.add_argument(
        "--allow-float", action="store_true", help="accept a plan that returns nearly all weights to float"
    )
    parser.add_argument("--no-repairs", action="store_true", help="change only the config, which is quicker")
    parser.add_argument("--diff", action="store_true", help="print the edit instead of writing it")
    parser.add_argument(
        "--verify-to-end", action="store_true", help="run the whole edited script before the edit is written"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(options: argparse.Namespace) -> int:
    # Every command loads this file, and `check` must start quickly.
    from qdqlint.cli.formats import fix_json

    result = _search(options)
    delivers = result.reached and bool(result.edits)
    if options.format == "json":
        if delivers and not options.diff:
            write(result.edits)
        print(fix_json.render(result, is_written=delivers and not options.diff))
    else:
        try:
            # With --diff, stdout is a patch and nothing else.
            print(*_lines(result, options), sep="\n", file=sys.stderr if options.diff else sys.stdout)
        finally:  # Under `| head` printing may fail, which must not cost the edit.
            if delivers:
                deliver(result.edits, as_patch=options.diff)
    if not result.reached:
        return running.FINDINGS
    return running.CANNOT_ANALYZE if result.is_inconclusive else running.CLEAN


def _search(options: argparse.Namespace) -> FixResult:
    from qdqlint.planner.size_limit import SizeLimit
    from qdqlint.session.fixing.fixer import CannotFixError, Fixer, bring_up_to_date, goal_of

    targets = options.target_sqnr, options.target_metric, options.target_kl
    for target in targets:
        running.check_target(target)
    if options.target_kl is not None and options.target_kl <= 0:
        raise running.UsageError("--target-kl must be more than 0")
    try:
        max_size = None if options.max_size is None else SizeLimit.parse(options.max_size)
    except ValueError as error:
        raise running.UsageError(f"--max-size: {printable(str(error))}") from None
    with running.open_session(options, reruns=True) as session:
        fixer = None
        try:
            with running.progress_bar() as callbacks:
                bring_up_to_date(session, callbacks, anew=options.no_cache)
                goal = goal_of(
                    session.settings, *targets, max_size, options.allow_float, not options.no_repairs
                )
                result = (fixer := Fixer(session, goal, callbacks)).search()
                if options.verify_to_end and result.reached and result.edits:
                    fixer.verify_to_end()
                return result
        except KeyboardInterrupt:
            if best := fixer and fixer.best_so_far():
                heading = "Interrupted, so nothing was changed. The best so far:"
                print(heading, *best, "The same command goes on from here.", sep="\n", file=sys.stderr)
            raise
        except CannotFixError as error:
            raise running.UsageError(printable(str(error))) from None


def _lines(result: FixResult, options: argparse.Namespace) -> list[str]:
    from qdqlint.session.fixing.fixer import REST_NOT_RUN

    if not result.reached:
        return [f"{result.why_no_edit}, so nothing was changed. The best found:", *result.summary]
    if not result.edits:
        return [*result.summary, f"{result.why_no_edit}, so nothing was changed."]
    if options.verify_to_end:
        return [*result.summary, "The edited script ran to its end."]
    return [*result.summary, f"{REST_NOT_RUN}; `--verify-to-end` runs it."]


def deliver(edits: Sequence[FileEdit], as_patch: bool) -> None:
    if as_patch:
        sys.stdout.buffer.write(patch_of(edits))
        return
    write(edits)
    for edit in edits:
        print(f"Wrote {printable(os.path.relpath(edit.path))}.")


def patch_of(edits: Sequence[FileEdit]) -> bytes:
    from qdqlint.source.saving import NotSavedError, patch

    try:
        return b"".join(map(patch, edits))
    except NotSavedError as error:
        raise running.UsageError(f"{error}, so nothing was written") from None


def write(edits: Sequence[FileEdit]) -> None:
    from qdqlint.source.saving import NotSavedError, save

    try:
        if installed := next((edit.path for edit in edits if is_installed(edit.path)), None):
            raise NotSavedError(f"{installed} is part of an installed package")
        save(edits)
    except NotSavedError as error:
        raise running.UsageError(f"{error}, so nothing was written") from None
