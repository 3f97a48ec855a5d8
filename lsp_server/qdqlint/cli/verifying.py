"""`--verify-fixes`, which `check` and `report` share."""

from __future__ import annotations

import argparse

from qdqlint.cli import running
from qdqlint.printable import printable
from qdqlint.rules.fix_types import Fix
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify-fixes",
        action="store_true",
        help="measure each fix by running the edited script, without saving it",
    )


def verify_fixes(view: DiagnosisView, offers: Offers) -> None:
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
