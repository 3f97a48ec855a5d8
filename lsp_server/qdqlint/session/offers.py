"""The fixes for a place in the user's code, each with what is known of its effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qdqlint.fixes import spelling
from qdqlint.fixes.plan import Plan
from qdqlint.fixes.verdict import Verdict
from qdqlint.fixes.workspace import NotEditableError, Workspace
from qdqlint.report import Failure, Layer
from qdqlint.report.layer import FLOAT
from qdqlint.rules.finding import Finding
from qdqlint.session.controlled_trials import recall_trial, run_trial, with_line
from qdqlint.session.drafts import Drafts
from qdqlint.session.session import Session
from qdqlint.session.view import View
from qdqlint.session.workers import RunCallbacks
from qdqlint.source.edits import FileEdit

_NEARLY_DB = 1.5


@dataclass(frozen=True)
class Offer:
    action: str
    plan: Plan
    edits: Sequence[FileEdit] = ()
    estimate: str | None = None
    verdict: Verdict | None = None
    """None until the edited text has run."""
    obstacle: NotEditableError | None = None
    not_measured: str | None = None
    """Why its trial said nothing about the edit, which leaves the estimate."""

    @property
    def edited_sources(self) -> dict[str, str]:
        return {edit.path: edit.after for edit in self.edits}

    @property
    def is_pending(self) -> bool:
        """Whether a trial has yet to be tried."""
        return bool(self.edits) and self.verdict is None and self.not_measured is None

    @property
    def is_swap(self) -> bool:
        return bool(self.plan.layers or self.plan.everywhere)

    @property
    def title(self) -> str:
        effect = self.verdict.effect if self.verdict else self.estimate and f"estimate: {self.estimate}"
        return f"{self.action} ({effect})" if effect else self.action


class Offers:
    """Reads what is known, and runs nothing unless `measure` is called."""

    def __init__(self, session: Session, view: View, drafts: Drafts | None = None) -> None:
        self._drafts = drafts or Drafts()
        self._session = session
        self._view = view
        self._report = view.report
        record = session.record
        self.is_current = bool(
            record and record.report is view.report and not record.changed_text(view.source)
        )

    def for_finding(self, finding: Finding) -> list[Offer]:
        if finding.run is None:
            return []
        if finding.suggestion:
            return self._ranked(list(self._renaming(finding)))
        layer = self._view.diagnosis.layer(finding.run, finding.layer)
        return self.for_layer(finding.run, layer) if layer else []

    def for_layer(self, run: int, layer: Layer) -> list[Offer]:
        """Best first, and without those that were measured and do not help."""
        drafts = {each.action: each for each in self._drafts.for_layer(run, layer, self._view)}.values()
        offers = self._ranked(
            [
                Offer(each.action, each.plan, each.edits, each.estimate, obstacle=each.obstacle)
                for each in drafts
            ]
        )
        return [each for each in offers if not (layer.wipes and each.verdict and not each.verdict.restores)]

    def measure(self, offers: Sequence[Offer], callbacks: RunCallbacks) -> None:
        for offer in offers:
            if offer.is_pending and (
                failure := run_trial(self._session, offer.edited_sources, callbacks).unrelated
            ):
                self._drafts.refusals[offer.action] = failure

    def _described(self, failure: Failure) -> str:
        return with_line(failure.message, failure.location and self._view.move(failure.location))

    def _workspace(self) -> Workspace:
        return Workspace(self._view.source, self._view.move)

    def _renaming(self, finding: Finding) -> Iterator[Offer]:
        if finding.location and finding.quoted and finding.suggestion and finding.run is not None:
            action, plan = f'Change "{finding.quoted}" to "{finding.suggestion}"', Plan(finding.run)
            try:
                yield Offer(
                    action,
                    plan,
                    spelling.rename(finding.location, finding.quoted, finding.suggestion, self._workspace()),
                )
            except NotEditableError as error:
                yield Offer(action, plan, obstacle=error)

    def _ranked(self, drafts: list[Offer]) -> list[Offer]:
        offers, record = [], self._session.record
        has_trials = self.is_current and record and record.trials
        for draft in drafts:
            trial = recall_trial(self._session, draft.edited_sources) if draft.edits and has_trials else None
            if failure := trial.unrelated if trial else self._drafts.refusals.get(draft.action):
                offers.append(replace(draft, not_measured=self._described(failure)))
                continue
            verdict = self._drafts.verdict(draft.plan, self._report, trial.report) if trial else None
            if (draft.edits or draft.obstacle) and not (verdict and verdict.objection):
                offers.append(replace(draft, verdict=verdict))
        figures = [
            offer.verdict.sqnr_db for offer in offers if offer.verdict and offer.verdict.sqnr_db is not None
        ]
        quantized = [
            offer.verdict.sqnr_db or 0.0 for offer in offers if offer.verdict and not _goes_float(offer)
        ]
        bar = max(quantized or figures, default=0.0) - _NEARLY_DB

        def rank(offer: Offer) -> tuple[bool, bool, bool]:
            falls_short = offer.verdict is not None and (offer.verdict.sqnr_db or 0.0) < bar
            return offer.obstacle is not None, falls_short, _goes_float(offer)

        return sorted(offers, key=rank)


def _goes_float(offer: Offer) -> bool:
    return any(FLOAT in keys for keys in offer.plan.layers.values())
