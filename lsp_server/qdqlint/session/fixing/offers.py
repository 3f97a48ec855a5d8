"""The fixes for a place in the user's code, each with its edit and what is known of its effect."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.effects import MeasuredEffect, describe_estimate, measured_effect
from qdqlint.fixes.estimates import HELPS_DB, EstimatedEffect
from qdqlint.fixes.titles import title_of
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Failure, Layer, Report
from qdqlint.report.layer import FLOAT
from qdqlint.rules import low_sqnr, missing_qconfig, not_delegated, regression
from qdqlint.rules.finding import Finding
from qdqlint.rules.fix_types import Fix, RescaleArgument, SetConfig
from qdqlint.rules.wording import with_line
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.session import Session
from qdqlint.session.workers import RunCallbacks
from qdqlint.source.edits import FileEdit
from qdqlint.source.text import Source

_NEARLY_DB = 1.5
"""An offer this close to the best one keeps its place in the order."""


@dataclass(frozen=True)
class Offer:
    """A fix with its edit and its effect, as a quick fix or a `fix:` line shows it."""

    fix: Fix
    action: str
    """The title, without the effect."""
    estimate: str | None = None
    """Only a fix that the shadows chose has one."""
    edits: Sequence[FileEdit] = ()
    obstacle: NotEditableError | None = None
    measured: MeasuredEffect | None = None
    not_measured: str | None = None
    """Why its trial said nothing about the edit, which leaves the estimate."""

    @property
    def edited_sources(self) -> dict[str, str]:
        return {edit.path: edit.after for edit in self.edits}

    @property
    def is_pending(self) -> bool:
        """Whether its trial has yet to run."""
        return bool(self.edits) and self.measured is None and self.not_measured is None

    @property
    def title(self) -> str:
        effect = self.measured.text if self.measured else self.estimate and f"estimate: {self.estimate}"
        return f"{self.action} ({effect})" if effect else self.action


@dataclass
class OfferCache:
    """What `Offers` has worked out for one diagnosis, so that a keystroke need not repeat it."""

    written: dict[Fix | EstimatedEffect, tuple[Offer, dict[str, Source | None]]] = field(default_factory=dict)
    """With the texts that each edit was made for."""
    effects: dict[Fix, tuple[Report, MeasuredEffect]] = field(default_factory=dict)
    """With the trial that each was read from."""
    failures: dict[Fix, Failure] = field(default_factory=dict)
    """Why the last trial said nothing about its edit. The session does not store every such trial."""


class Offers:
    """Takes fixes of every kind through edit, trial and effect. It runs nothing unless told to `measure`."""

    def __init__(self, session: Session, view: DiagnosisView, cache: OfferCache | None = None) -> None:
        self._session = session
        self._view = view
        self._cache = cache or OfferCache()
        self._trials = TrialRunner(session)
        record = session.record
        self.is_current = bool(
            record and record.report is view.report and not record.changed_text(view.source)
        )
        """Whether the results are those of today's text, without which a trial could not be compared."""

    def for_diagnostic(self, diagnostic: Diagnostic) -> list[Offer]:
        """Those that are shown and measured without being asked for."""
        return self.for_finding(diagnostic.findings[0]) if diagnostic.shows_fixes else []

    def for_finding(self, finding: Finding) -> list[Offer]:
        """The rule's own fix, or else those swaps for the finding's layer that answer it."""
        if finding.fix:
            return self._ranked([self._written(finding.fix)])
        index = finding.conversion_index
        if index is None or not (layer := self._view.diagnosis.layer(index, finding.layer)):
            return []
        if finding.code in (low_sqnr.CODE, missing_qconfig.CODE, regression.CODE):
            return self.for_layer(index, layer)
        if finding.code == not_delegated.CODE:  # An integer backend takes the layer once it is quantized.
            return [each for each in self.for_layer(index, layer) if _quantizes(each)]
        return []

    def for_layer(self, index: int, layer: Layer) -> list[Offer]:
        """Best first, and without those that were measured and do not help."""
        estimates = self._view.diagnosis.estimators[index].for_layer(layer)
        written = (self._written(estimate.fix, estimate) for estimate in estimates)
        offers = self._ranked({each.action: each for each in written}.values())
        return [each for each in offers if not (layer.wipes and each.measured and not each.measured.restores)]

    def measure(self, offers: Iterable[Offer], callbacks: RunCallbacks) -> None:
        for offer in (each for each in offers if each.is_pending):
            if failure := self._trials.run(offer.edited_sources, callbacks).unrelated_failure:
                self._cache.failures[offer.fix] = failure

    def _written(self, fix: Fix, estimate: EstimatedEffect | None = None) -> Offer:
        view = self._view
        offer, read = self._cache.written.get(estimate or fix, (None, {}))
        if offer and all(view.source(path) is source for path, source in read.items()):
            return offer
        described = describe_estimate(estimate, view.report) if estimate else None
        offer = Offer(fix, title_of(fix, view.report), described)
        builder = EditBuilder(view.source, view.move)
        try:
            offer = replace(
                offer, edits=edits_for(fix, view.report, builder, view.diagnosis.settings.candidates)
            )
        except NotEditableError as error:
            offer = replace(offer, obstacle=error.with_traceback(None))
        self._cache.written[estimate or fix] = offer, builder.read
        return offer

    def _with_effect(self, offer: Offer) -> Offer:
        record, effects = self._session.record, self._cache.effects
        has_trials = self.is_current and record and record.trials
        trial = self._trials.recall(offer.edited_sources) if offer.edits and has_trials else None
        if failure := trial.unrelated_failure if trial else self._cache.failures.get(offer.fix):
            location = failure.location and self._view.move(failure.location)
            return replace(offer, not_measured=with_line(failure.message, location))
        if not trial:
            return offer
        if offer.fix not in effects or effects[offer.fix][0] is not trial.report:
            effects[offer.fix] = trial.report, _effect(offer.fix, self._view.report, trial.report)
        return replace(offer, measured=effects[offer.fix][1])

    def _ranked(self, written: Iterable[Offer]) -> list[Offer]:
        offers = [self._with_effect(each) for each in written if each.edits or each.obstacle]
        offers = [each for each in offers if not (each.measured and each.measured.objection)]
        figures = [(each.measured.quality_db or 0.0, _goes_float(each)) for each in offers if each.measured]
        quantized = [db for db, goes_float in figures if not goes_float]
        bar = max(quantized or [db for db, _ in figures], default=0.0) - _NEARLY_DB

        def rank(offer: Offer) -> tuple[bool, bool, bool]:
            falls_short = offer.measured is not None and (offer.measured.quality_db or 0.0) < bar
            return offer.obstacle is not None, falls_short, _goes_float(offer)

        return sorted(offers, key=rank)


def _effect(fix: Fix, baseline: Report, trial: Report) -> MeasuredEffect:
    """A rescaled input is a guess at the script's preprocessing, which only a better output bears out."""
    effect = measured_effect(fix, baseline, trial)
    if isinstance(fix, RescaleArgument) and not effect.objection:
        before = baseline.conversions[fix.conversion_index].output.sqnr_db
        if before is None or effect.sqnr_db is None or effect.sqnr_db < before + HELPS_DB:
            return replace(effect, objection=f"it does not help ({effect.text})")
    return effect


def _quantizes(offer: Offer) -> bool:
    return isinstance(offer.fix, SetConfig) and ("default",) in offer.fix.layers.values()


def _goes_float(offer: Offer) -> bool:
    return isinstance(offer.fix, SetConfig) and any(FLOAT in keys for keys in offer.fix.layers.values())
