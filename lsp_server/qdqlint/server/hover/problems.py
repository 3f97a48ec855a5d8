"""A finding in a hover: what is wrong, why, and what to do."""

from __future__ import annotations

import os
from collections.abc import Iterator

from qdqlint import rules
from qdqlint.fixes.estimates import WORTH_SHOWING_DB
from qdqlint.rules import low_sqnr, regression
from qdqlint.rules.causes import SATURATION
from qdqlint.rules.finding import Finding
from qdqlint.server.markup import Advice, Block, Code, Paragraph
from qdqlint.server.scripts import Script
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import Offer

_HARMLESS = "Nothing has to change: this layer does little harm to the output."
_NO_FIX = (
    f"No quick fix for this layer gains {WORTH_SHOWING_DB:g} dB at the output. "
    "The lens `Fix…` above the convert call searches the whole model."
)


def place_of(finding: Finding, view: DiagnosisView) -> str | None:
    moved = finding.location and view.move(finding.location)
    return f"{os.path.basename(moved.path)}:{moved.line}" if moved else None


def verdict(finding: Finding, message: str, place: str | None = None) -> Iterator[Block]:
    """`place` is that of a finding on another line."""
    yield Paragraph(message, finding.severity.capitalize() + f" at {place}" * bool(place))
    if finding.cause:
        yield Paragraph(finding.cause.text, "Cause")


def is_about_the_loss(finding: Finding) -> bool:
    """Whether its fixes are configs that compete, rather than the correction of a mistake."""
    saturates = finding.cause is not None and finding.cause.kind == SATURATION
    is_of_rounding = finding.code in (low_sqnr.CODE, regression.CODE) and not rules.is_a_mistake(finding)
    return is_of_rounding and (saturates or not finding.fix)


def remedy(script: Script, finding: Finding, place: str | None = None) -> Iterator[Block]:
    is_worth_fixing = finding.is_serious or finding.fix
    offers = script.offers.for_finding(finding) if is_worth_fixing else []
    if best := next((each for each in offers if each.obstacle or not each.is_minor), None):
        yield from _fix("Best fix" if is_about_the_loss(finding) else "Fix", best, place)
    elif finding.code != low_sqnr.CODE:
        yield Advice(rules.advice(finding.code))
    elif finding.is_serious:
        if not rules.is_a_mistake(finding):
            yield Advice(_NO_FIX)
    elif not _is_a_victim(finding, script.view):
        yield Paragraph(_HARMLESS)


def _is_a_victim(finding: Finding, view: DiagnosisView) -> bool:
    return (finding.conversion_index, finding.layer) in view.diagnosis.serious_by_layer


def model_fixes(script: Script, index: int) -> Iterator[Block]:
    offers, problem = script.offers.for_model(index), script.view.problem_of_model(index)
    # Below a mistake in the script, "Best fix" would read as the cure for that.
    first = "Best fix" if not problem or is_about_the_loss(problem) else "For less rounding error"
    labelled = {first: offers.best, "With repairs": script.offers.with_repairs(index)}
    for label, offer in (*labelled.items(), ("Next step up", offers.step_up)):
        yield from _fix(label, offer) if offer else ()


def _fix(label: str, offer: Offer, place: str | None = None) -> Iterator[Block]:
    if offer.obstacle:
        yield Paragraph(f"{offer.title}. This has to be done by hand, since {offer.obstacle}.", label)
        yield from [Code(offer.obstacle.snippet)] * bool(offer.obstacle.snippet)
        return
    text = f"{offer.title}. It is a quick fix {f'at {place}' if place else 'on this line'}."
    yield Paragraph(text + f" Not measured: {offer.not_measured}" * bool(offer.not_measured), label)
