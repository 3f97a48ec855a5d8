"""Run a quantization script, and report the layers that it hurts."""

from __future__ import annotations

import argparse

from qdqlint.cli import running
from qdqlint.cli.formats import json_format
from qdqlint.session.offers import Offers
from qdqlint.session.view import View
from qdqlint.session.workers import Observer


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_script_arguments(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--until",
        choices=("convert", "lowered", "end"),
        default="end",
        help="end the script at the first such event",
    )
    parser.add_argument(
        "--verify-fixes",
        action="store_true",
        help="measure each fix by running the edited script, without saving it",
    )


def run(options: argparse.Namespace) -> int:
    with running.open_session(options, reruns=options.verify_fixes) as session:
        cached = running.bring_up_to_date(session, options, options.until)
        view = running.view_of(session)
        offers = Offers(session, view)
        if options.verify_fixes and offers.is_current:
            _verify(view, offers)
    if options.format == "json":
        print(json_format.render(view, offers, cached))
    else:
        from qdqlint.cli.formats import text_format  # The server starts through here too, and has no rich.

        text_format.show(view, offers, session.record.created_at if cached and session.record else None)
    if view.report.failure:
        return running.CANNOT_ANALYZE
    return (
        running.FINDINGS
        if any(each.severity in ("warning", "error") for each in view.diagnostics)
        else running.CLEAN
    )


def _verify(view: View, offers: Offers) -> None:
    worst = [each.findings[0] for each in view.diagnostics if each.severity == "warning"]
    pending = [offer for finding in worst for offer in offers.for_finding(finding) if offer.is_pending]
    with running.progress_bar() as observer:
        for index, offer in enumerate(pending):
            observer.progress(f"Measuring: {offer.action}", index / len(pending))
            offers.measure([offer], Observer())
