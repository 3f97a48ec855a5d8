"""Run a quantization script, and report the layers that it hurts."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import get_args

from qdqlint.cli import running
from qdqlint.cli.fix_command import FixCommand
from qdqlint.cli.formats import github_format, json_format, sarif_format, text_format
from qdqlint.printable import printable
from qdqlint.report.baseline import read_baseline
from qdqlint.report.messages import Until
from qdqlint.report.serialization import MalformedError
from qdqlint.rules.fix_types import Fix
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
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
    parser.add_argument(
        "--verify-fixes",
        action="store_true",
        help="measure each fix by running the edited script, without saving it",
    )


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
                _verify(view, offers)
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


def _verify(view: DiagnosisView, offers: Offers) -> None:
    """Each model's best fix first, and repairs last. A trial may strike an offer, and bring up another."""

    def pending() -> list[Offer]:
        of_findings = (offer for each in view.diagnostics for offer in offers.for_diagnostic(each))
        repaired = filter(None, map(offers.with_repairs, range(len(view.report.conversions))))
        found = {each.fix: each for each in (*offers.for_models(), *of_findings, *repaired)}
        return [each for each in found.values() if each.is_pending and each.fix not in tried]

    tried: set[Fix] = set()
    with running.progress_bar() as callbacks:
        while batch := pending():
            total = len(tried) + len(batch)
            for offer in batch:
                callbacks.progress(f"Measuring: {printable(offer.action)}", len(tried) / total)
                offers.measure([offer], RunCallbacks())
                tried.add(offer.fix)
