"""The fixes for a place in the user's code, each with its edit and what is known of its effect."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.effects import MeasuredEffect, describe_estimate, measured_effect
from qdqlint.fixes.estimates import CLEARLY_DB, HELPS_DB, EstimatedEffect, ModelFixes, helps
from qdqlint.fixes.titles import title_of
from qdqlint.fixes.writing import edits_for
from qdqlint.planner.repairs import REPAIR_DB
from qdqlint.report import Failure, Layer, Report
from qdqlint.report.figures import noise_ratio
from qdqlint.report.layer import FLOAT
from qdqlint.report.output_state import state_of
from qdqlint.rules import low_sqnr, missing_qconfig, not_delegated, regression
from qdqlint.rules.finding import Finding
from qdqlint.rules.fix_types import Fix, RenamePattern, RescaleArgument, SetConfig
from qdqlint.rules.wording import with_line
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import ModelOffers, Offer
from qdqlint.session.fixing.planning import recall_or_plan_fixes
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.session import Session
from qdqlint.session.workers import RunCallbacks
from qdqlint.source.text import Source

_NEARLY_DB = 1.5
"""An offer this close to the best one keeps its place in the order."""


@dataclass
class OfferCache:
    """What `Offers` has worked out for one diagnosis, so that a keystroke need not repeat it."""

    written: dict[Fix | EstimatedEffect, tuple[Offer, dict[str, Source | None]]] = field(default_factory=dict)
    """With the texts that each edit was made for."""
    effects: dict[Fix, tuple[Report, MeasuredEffect]] = field(default_factory=dict)
    """With the trial that each was read from."""
    failures: dict[Fix, Failure] = field(default_factory=dict)
    """Why the last trial said nothing about its edit. The session does not store every such trial."""
    present_bytes: dict[int, int] = field(default_factory=dict)
    """Of each conversion, which is a sum over all its layers."""
    plans: Future[dict[int, ModelFixes]] | None = None
    """Until it is done, there are no fixes for whole models. If none was begun, the first need plans them."""


class Offers:
    """Takes fixes of every kind through edit, trial and effect. It runs nothing unless told to `measure`."""

    def __init__(self, session: Session, view: DiagnosisView, cache: OfferCache | None = None) -> None:
        self._session = session
        self._view = view
        self._cache = cache or OfferCache()
        self._trials = TrialRunner(session)
        self.only_describes = False
        """Whether no edit will be run or applied. One is still needed whole to find its stored trial."""
        record = session.record
        self.is_current = bool(
            record and record.report is view.report and not record.changed_text(view.source)
        )
        """Whether the results are those of today's text, without which a trial could not be compared."""

    @property
    def plans(self) -> Future[dict[int, ModelFixes]] | None:
        return self._cache.plans

    def for_diagnostic(self, diagnostic: Diagnostic) -> list[Offer]:
        """Those that are shown and measured without being asked for."""
        return self.for_finding(diagnostic.findings[0]) if diagnostic.shows_fixes else []

    def for_finding(self, finding: Finding) -> list[Offer]:
        """The rule's own fix, or else those swaps for the finding's layer that answer it."""
        if finding.fix:
            return self._ranked([self._written(finding.fix)])
        index = finding.conversion_index
        if index is not None and finding.code == regression.CODE and not finding.layer:
            return self.for_model(index).all
        if index is None or not (layer := self._view.diagnosis.layer(index, finding.layer)):
            return []
        if finding.code in (low_sqnr.CODE, missing_qconfig.CODE, regression.CODE):
            return self.for_layer(index, layer)
        if finding.code == not_delegated.CODE:  # An integer backend takes the layer once it is quantized.
            return [each for each in self._own(index, layer) if _quantizes(each)]
        return []

    def for_layer(self, index: int, layer: Layer) -> list[Offer]:
        """First those of other lines' findings that concern it: a typo in its rule, or a wiped-out output."""
        diagnosis = self._view.diagnosis
        findings = diagnosis.serious_by_layer.get((index, layer.fqn), ())
        corrections = [self._written(each.fix) for each in findings if isinstance(each.fix, RenamePattern)]
        culprits = (diagnosis.layer(index, each.layer) for each in findings if layer.fqn in each.victims)
        return [*self._ranked(corrections), *self._configs_for(index, next(culprits, None) or layer)]

    def _configs_for(self, index: int, layer: Layer) -> list[Offer]:
        """The model's fixes that help the layer, then its own. None was measured and found not to help."""
        own, conversion = self._own(index, layer), self._view.report.conversions[index]
        if layer.wipes or layer.left_in_float:  # The planner restores no output, and quantizes no more.
            return own
        # Where a flagged layer's own fixes are worth little, the model's loss lies elsewhere.
        is_flagged = (index, layer.fqn) in self._view.diagnosis.flagged_layers
        takes_any = is_flagged and all(each.is_minor for each in own)
        planned = [
            each
            for each in self._planned(index).all
            if takes_any or (isinstance(each.fix, SetConfig) and helps(each.fix, layer, conversion))
        ]
        bar_db = (planned[0].gain_db or 0.0) + CLEARLY_DB if planned else math.inf
        leading = [each for each in own[:1] if each.measured and (each.gain_db or 0.0) > bar_db]
        offers = {each.action: each for each in (*leading, *planned)}
        offers |= {each.action: each for each in own if each.action not in offers}
        return sorted(offers.values(), key=lambda each: (each.obstacle is not None, each.is_minor))

    def for_model(self, index: int) -> ModelOffers:
        """A wiped-out output comes before the loss, as it does in `qdqlint fix`."""
        for layer in self._view.diagnosis.wiping_layers[index]:
            if offers := self._own(index, layer):
                return ModelOffers(offers[0])
        return self._planned(index)

    def for_models(self) -> list[Offer]:
        indices = range(len(self._view.report.conversions))
        return [offer for index in indices for offer in self.for_model(index).all]

    def all_for_model(self, index: int) -> list[Offer]:
        """Also the one with repairs, which must not be measured unasked."""
        offers = self.for_model(index)
        return list(filter(None, (offers.best, self.with_repairs(index), offers.step_up)))

    def with_repairs(self, index: int) -> Offer | None:
        """The model's best fix, or its present config, with repairs. None unless they add to the gain."""
        best = self.for_model(index).best
        plain, plain_db = (best.fix, best.gain_db or 0.0) if best else (SetConfig(index), 0.0)
        if not (repaired := self._plans(index).repaired.get(plain)) or (best and best.obstacle):
            return None
        estimate, added_db = repaired
        # A trial may have corrected the estimate of the fix without repairs.
        corrected = replace(estimate, gain=1 - noise_ratio(plain_db + added_db))
        text, written = describe_estimate(corrected, self._view.report), self._written(estimate.fix, estimate)
        offers = self._ranked(
            [replace(written, estimate=text, gain_db=corrected.gain_db, expected=corrected)]
        )
        return next((each for each in offers if (each.gain_db or 0.0) >= plain_db + REPAIR_DB), None)

    def for_estimate(self, estimate: EstimatedEffect) -> Offer:
        """Whatever its trial has shown."""
        return self.with_effect(self._written(estimate.fix, estimate))

    def _plans(self, index: int) -> ModelFixes:
        if not (plans := self._cache.plans):
            plans = Future()
            plans.set_result(recall_or_plan_fixes(self._session, self._view.diagnosis))
            self._cache.plans = plans
        return plans.result().get(index, ModelFixes()) if plans.done() else ModelFixes()

    def _planned(self, index: int) -> ModelOffers:
        fixes = self._plans(index)
        best = self._most_promising(fixes.same_size)
        larger = ((estimate, self._viable(estimate)) for estimate in fixes.step_up)
        for estimate, offer in larger:
            if offer and offer.edits:
                return ModelOffers(best, offer, self._present_bytes(index) + estimate.added_bytes)
        return ModelOffers(best)

    def _present_bytes(self, index: int) -> int:
        if index not in (known := self._cache.present_bytes):
            known[index] = self._view.report.conversions[index].weight_bytes
        return known[index]

    def _most_promising(self, estimates: Sequence[EstimatedEffect]) -> Offer | None:
        """The first that can be written, unless its trial fell well short of what a later one promises."""
        best, by_hand, bar_db = None, None, -math.inf
        for estimate in estimates:
            if estimate.gain_db - estimate.penalty_db < bar_db + _NEARLY_DB:
                break
            if not (offer := self._viable(estimate)):
                continue
            if offer.obstacle:
                by_hand = by_hand or offer
            elif (merit_db := (offer.gain_db or 0.0) - estimate.penalty_db) > bar_db:
                best, bar_db = offer, merit_db
        return best or by_hand

    def _viable(self, estimate: EstimatedEffect) -> Offer | None:
        offers = self._ranked([self._written(estimate.fix, estimate)])
        return next((each for each in offers if not each.is_minor), None)

    def _own(self, index: int, layer: Layer) -> list[Offer]:
        """Best first."""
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
        offer = Offer(fix, title_of(fix, view.report), expected=estimate)
        if estimate:
            gain_db = estimate.gain_db if _is_for_the_loss(estimate.fix, view) else None
            offer = replace(offer, estimate=describe_estimate(estimate, view.report), gain_db=gain_db)
        builder = EditBuilder(view.source, view.move)
        builder.skips_repairs_file = self.only_describes and not (
            self._session.record and self._session.record.trials
        )
        settings, module = view.diagnosis.settings, self._session.target.module
        try:
            edits = edits_for(fix, view.report, builder, settings.candidates, settings.inputs, module)
            offer = replace(offer, edits=edits)
        except NotEditableError as error:
            offer = replace(offer, obstacle=error.with_traceback(None))
        self._cache.written[estimate or fix] = offer, builder.read
        return offer

    def with_effect(self, offer: Offer) -> Offer:
        record, effects = self._session.record, self._cache.effects
        has_trials = self.is_current and record and record.trials
        if not (has_trials or self._cache.failures):  # A fix of many layers takes long to hash.
            return offer
        trial = self._trials.recall(offer.edited_sources) if offer.edits and has_trials else None
        if failure := trial.unrelated_failure if trial else self._cache.failures.get(offer.fix):
            location = failure.location and self._view.move(failure.location)
            return replace(offer, not_measured=with_line(failure.message, location))
        if not trial:
            return offer
        if offer.fix not in effects or effects[offer.fix][0] is not trial.report:
            effects[offer.fix] = trial.report, _effect(offer.fix, self._view.report, trial.report)
        effect, index = effects[offer.fix][1], offer.fix.conversion_index
        if offer.gain_db is not None and effect.quality_db is not None and index is not None:
            before_db = self._view.report.conversions[index].output.quality_db or 0.0
            offer = replace(offer, gain_db=effect.quality_db - before_db)
        return replace(offer, measured=effect)

    def _ranked(self, written: Iterable[Offer]) -> list[Offer]:
        offers = [self.with_effect(each) for each in written if each.edits or each.obstacle]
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


def _is_for_the_loss(fix: SetConfig, view: DiagnosisView) -> bool:
    """Others quantize a skipped layer or restore a wiped-out output, or their gain cannot be told."""
    index = fix.conversion_index
    is_measured = state_of(view.report.conversions[index].output) == "measured"
    return is_measured and not view.diagnosis.wiping_layers[index] and ("default",) not in fix.layers.values()


def _quantizes(offer: Offer) -> bool:
    return isinstance(offer.fix, SetConfig) and ("default",) in offer.fix.layers.values()


def _goes_float(offer: Offer) -> bool:
    return isinstance(offer.fix, SetConfig) and any(FLOAT in keys for keys in offer.fix.layers.values())
