"""Run a quantization script, and report the layers that it hurts."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import get_args

from qdqlint.cli import running, verifying
from qdqlint.cli.fix_command import FixCommand
from qdqlint.cli.formats import github_format, json_format, sarif_format, text_format
from qdqlint.report.baseline import read_baseline
from qdqlint.report.messages import Until
from qdqlint.report.serialization import MalformedError
from qdqlint.session.fixing.offers import Offers
from qdqlint.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_script_arguments(parser)
    parser.add_argument("--format", choices=("text", "json", "sarif", "github"), default="text")
    parser.add_argument("--layers", action="store_true", help="also print the table of all layers")
    parser.add_argument(
        "--baseline", metavar="FILE", help="fail only on what is worse than in this JSON report"
    )
    parser.add_argument(
        "--margin", type=float, metavar="DB", help="how much worse than the baseline is allowed"
    )
    parser.add_argument("--until", choices=get_args(Until), help="end the script at the first such event")
    verifying.add_flag(parser)


def run(options: argparse.Namespace) -> int:
    with running.open_session(options, reruns=options.verify_fixes) as session:
        if options.baseline:
            session.settings = _with_baseline(session.settings, options.baseline, options.margin)
        earlier, cached, is_interrupted = session.record, False, False
        try:
            cached = running.bring_up_to_date(session, options)
        except KeyboardInterrupt:
            if session.record is earlier:  # Nothing was finished.
                raise
            is_interrupted = True
        view = running.view_of(session)
        offers = Offers(session, view)
        offers.only_describes = not options.verify_fixes
        try:
            if options.verify_fixes and offers.is_current and not is_interrupted:
                verifying.verify_fixes(view, offers)
        except KeyboardInterrupt:
            is_interrupted = True
    if options.format == "json":
        print(json_format.render(view, offers, FixCommand(options), cached))
    elif options.format != "text":
        print({"sarif": sarif_format, "github": github_format}[options.format].render(view))
    else:
        cached_at = session.record.created_at if cached and session.record else None
        text_format.show(view, offers, FixCommand(options), cached_at, options.layers)
    if is_interrupted:
        sys.stdout.flush()
        print("qdqlint: Interrupted, so these results are partial.", file=sys.stderr)
        return running.INTERRUPTED
    if view.report.failure:
        return running.CANNOT_ANALYZE
    # A baseline is how a project accepts the warnings that it has.
    failing = ("error",) if options.baseline else ("warning", "error")
    return running.FINDINGS if any(each.severity in failing for each in view.diagnostics) else running.CLEAN


def _with_baseline(settings: Settings, file: str, margin_db: float | None) -> Settings:
    try:
        baseline = read_baseline(Path(file).read_bytes())
    except (OSError, MalformedError) as error:
        raise running.UsageError(f"{file} cannot be a baseline: {error}") from None
    flags = {} if margin_db is None else {"baseline-margin-db": margin_db}
    return dataclasses.replace(settings.overridden(flags, "--margin", Path.cwd()), baseline=baseline)
