"""The comparison: batches go in one at a time, and layers with their figures come out."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import get_args

import torch

from qdqlint.report import Layer, Output, WipedSlices
from qdqlint.report.figures import sqnr_db
from qdqlint.report.fingerprint import Fingerprint
from qdqlint.report.losses import Losses
from qdqlint.report.messages import MEASURES, Measure
from qdqlint.report.output import Loss
from qdqlint.report.sample import Sample
from qdqlint.worker.compare.batch_outputs import BatchOutputs, compare_with_quantized
from qdqlint.worker.compare.format_scores import FormatScores, ScoringHook
from qdqlint.worker.compare.impact import Impact
from qdqlint.worker.compare.impact_verifier import ImpactVerifier
from qdqlint.worker.compare.layer_sums import LayerSums
from qdqlint.worker.compare.memory_budget import MemoryBudget
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.probes import Probes, RoughProbe, probes_for
from qdqlint.worker.compare.rank_group import RankGroup, SingleRank
from qdqlint.worker.compare.tensors import Batch, Outputs
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.totals import SummingHook, Totals
from qdqlint.worker.compare.trace import Noise, float_pass

_PREVIEWED_LAYERS = 10
"""A preview has the own errors and ranges of only so many, those of the largest impact."""
_KEPT_OUTPUTS = 1 << 19
"""The values of float outputs that are kept in all, each of which spares an exact run its reference pass."""
_NO_FLOAT_OUTPUT = "The model has no floating-point output to compare, so impact is not measured."
_NOT_FINITE = (
    "The float model's own output is all NaN or inf, so there is nothing to compare. "
    "The fault lies in its weights or inputs, not in quantization."
)
_PADDED = "Padding is left out of the figures."
_UNLIKE_RANKS = (
    "The ranks arrived at different scales, so the figures are those of their models taken together."
)


class Measurement:
    """Compares the two models of a pair: `add` each batch, `confirm`, then read `layers` and `output`.

    `batch_count` is about how many batches will come, which sets how many probes each one gets. The output
    is always compared, even with no `measures`.
    """

    def __init__(
        self,
        models: ModelPair,
        batch_count: int,
        measures: Iterable[Measure] = MEASURES,
        memory_limit_mb: int | None = None,
    ) -> None:
        self._models = models
        self._budget = MemoryBudget(measures, memory_limit_mb)
        self._totals = Totals(models.layers)
        self._impacts: dict[Loss, Impact] = {loss: Impact(models.layers) for loss in get_args(Loss)}
        self._batch_count = max(1, batch_count)
        self._ranks: RankGroup = SingleRank()
        self._seeds: list[int] = []
        self._references: dict[int, Outputs] = {}
        self._room = _KEPT_OUTPUTS
        self._wiped_by: dict[WipedSlices, int | None] = {}
        self._waiting_weights = list(models.weights) if self.takes("weight") else []
        self._totals.describe_weights(self._waiting_weights)

    def takes(self, measure: Measure) -> bool:
        return measure in self._budget.measures

    @property
    def can_probe_candidates(self) -> bool:
        return self._budget.candidates_fit and self._follows_gradients

    @property
    def _follows_gradients(self) -> bool:
        return self.takes("impact") and not self._impacts["squared-error"].failure

    @property
    def _impact(self) -> Impact:
        """In the loss that the model is judged by."""
        return self._impacts[self._totals.outputs.loss]

    def expect(self, batch_count: int) -> None:
        self._batch_count = max(1, batch_count)

    def macs_of_a_pass(self, batch: Batch, seed: int) -> int:
        """The multiply-accumulates of the quantized weights, or 0 if the measures do not tell."""
        self._admit(batch, seed)
        return sum(count * self._totals.layers[layer].fan_in for layer, count in self._budget.outputs.items())

    def add_weights(self, layers: Collection[int] | None = None) -> None:
        """Those of these layers, or all that are left. The first batch adds them too."""
        waiting = self._waiting_weights
        self._waiting_weights = [] if layers is None else [x for x in waiting if x.site.layer not in layers]
        self._totals.add_weights([x for x in waiting if layers is None or x.site.layer in layers])

    def add_outputs(self, compared: BatchOutputs, seed: int) -> None:
        self._totals.outputs.merge(compared.sums)
        self._totals.samples[seed] = compared.samples
        self._totals.batches += 1

    def add(
        self,
        batch: Batch,
        seed: int | None = None,
        preview: Callable[[], None] | None = None,
        scores: FormatScores | None = None,
    ) -> BatchOutputs:
        """`seed` decides the batch's probes, and must differ from that of every other batch.

        `preview` may be called midway, and can then read rough figures of this batch, if it is the first.
        `scores` get the batch too, if there is memory for that.
        """
        seed = len(self._seeds) if seed is None else seed
        models, totals = self._models, self._totals
        self._admit(batch, seed)
        tokens = Tokens(models.signature, batch)
        # A preview's deferred calls take memory, though less than the candidates do. It cannot estimate KL.
        preview = preview if self.can_probe_candidates and not self._budget.has_logits else None
        if not preview:
            self.add_weights()
        hook = SummingHook(totals, self._budget.measures, tokens, defers=bool(preview))
        scoring = ScoringHook(scores, hook) if scores and self.can_probe_candidates else None
        reference = float_pass(models, batch, seed, scoring or hook, self._follows_gradients)
        compared = compare_with_quantized(models, batch, seed, reference, hook.quantized_call)
        self.add_outputs(compared, seed)
        self._seeds.append(seed)
        outputs = totals.outputs.comparable(reference)
        if preview and outputs:
            with self._giving_up_impact_without_memory():
                self._preview(hook, RoughProbe(outputs, seed), seed, preview)
        self.add_weights()
        hook.add_deferred()
        if self.takes("impact"):
            self._keep(reference, seed)
            with self._giving_up_impact_without_memory():
                self._add_impact(hook.trace.noises, outputs, tokens, seed, scoring)
        if scores and scoring:
            scores.finish_batch(seed)
        return compared

    @contextlib.contextmanager
    def _giving_up_impact_without_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._budget.give_up("impact", "its backward pass ran out of memory")

    def _admit(self, batch: Batch, seed: int) -> None:
        """The budget's pass also shows whether the model can run with gradients at all."""
        try:
            self._budget.admit(self._models, batch, seed, self._follows_gradients)
        except Exception as error:  # One that is not the gradients' comes again without them.
            if isinstance(error, torch.OutOfMemoryError) or not self._follows_gradients:
                raise
            self._budget.admit(self._models, batch, seed, gradients=False)
            for impact in self._impacts.values():
                impact.fail(str(error.__cause__ or error).partition("\n")[0])

    def _add_impact(
        self, noises: list[Noise], outputs: Outputs, tokens: Tokens, seed: int, scoring: ScoringHook | None
    ) -> None:
        probes = probes_for(outputs, tokens.logits_among(outputs), self._batch_count, seed)
        squared, divergence = self._impacts["squared-error"], self._impacts["kl"]
        listeners = {loss: scoring.listener(loss) for loss in probes} if scoring else {}
        squared.add(noises, probes.get("squared-error"), seed, "kl" in probes, listeners.get("squared-error"))
        if "kl" in probes:
            if squared.failure:
                divergence.fail(squared.failure)
            divergence.add(noises, probes["kl"], seed, listener=listeners.get("kl"))

    def _preview(self, hook: SummingHook, probe: Probes, seed: int, preview: Callable[[], None]) -> None:
        rough = Impact(self._models.layers)
        rough.add(hook.trace.noises, probe, seed, keeps_graph=True)
        if rough.failure:
            return
        worst = rough.ranked()[:_PREVIEWED_LAYERS]
        self.add_weights(worst)
        hook.add_deferred(worst)
        impacts, self._impacts = self._impacts, self._impacts | {"squared-error": rough}
        try:
            preview()
        finally:
            self._impacts = impacts

    def _keep(self, reference: Outputs, seed: int) -> None:
        if (size := sum(output.numel() for output in reference.values())) <= self._room:
            self._room -= size
            self._references[seed] = {name: output.detach().clone() for name, output in reference.items()}

    def merge_ranks(self, ranks: RankGroup) -> None:
        """Merges the statistics of all ranks, after the last batch."""
        self._ranks = ranks
        self.add_weights()
        first, *others = ranks.gather((self._totals, self._impacts, self._budget))
        self._totals, self._impacts, self._budget = first
        for totals, impacts, budget in others:
            own_sites = self._totals.merge(totals)
            for loss, impact in impacts.items():
                self._impacts[loss].merge(impact, own_sites)
            self._budget.merge(budget)

    def confirm(self, batches: Sequence[Batch], is_frugal: bool = False) -> None:
        """Runs the doubtful and the worst layers exactly. `batches` are those that were added, in order."""
        if not self._has_impact:
            return
        by_seed = {seed: partial(batches.__getitem__, index) for index, seed in enumerate(self._seeds)}
        sums = self._totals, self._impacts
        verifier = ImpactVerifier(self._models, *sums, by_seed, self._references, self._ranks)
        verifier.confirm_impact(is_frugal)
        self._wiped_by = {wiped: verifier.layer_that_wipes(wiped) for wiped in self.output().wiped}

    @property
    def _has_impact(self) -> bool:
        return self.takes("impact") and self._totals.outputs.total.count > 0

    def output(self) -> Output:
        return self._totals.outputs.output()

    def fingerprint(self) -> Fingerprint:
        return self._totals.outputs.fingerprint()

    def samples(self) -> dict[int, list[Sample]]:
        return self._totals.samples

    def layers(self, planning: Collection[int] = ()) -> tuple[Layer, ...]:
        """`planning` has the seeds of the batches that plans are chosen on."""
        described, totals, impact = self._models.layers, self._totals, self._impact
        signal, has_impact = totals.outputs.total.signal, self._has_impact
        shares = impact.shares(len(described)) if has_impact else [None] * len(described)
        output_error = impact.by_site if has_impact else {}

        def measured(index: int, layer: Layer, sums: LayerSums) -> Layer:
            alone = self._impacts["squared-error"].energy(index) if has_impact else None
            divergence = impact.energy(index) if has_impact and totals.outputs.loss == "kl" else None
            squared, kl = (self._impacts[loss].energy(index, planning) for loss in get_args(Loss))
            return dataclasses.replace(
                layer,
                weight_count=sums.weight_count,
                planning_losses=Losses(
                    None if alone is None else squared, None if divergence is None else kl
                ),
                local=sums.local.error(),
                propagated=sums.propagated.error() if self.takes("propagated") else None,
                weight=sums.weight.error(),
                impact=shares[index],
                alone_sqnr_db=None if alone is None else sqnr_db(signal, alone),
                alone_kl=divergence and divergence / totals.outputs.predictions.positions,
                alone_is_exact=impact.is_exact(index),
                wipes=tuple(wiped for wiped, by in self._wiped_by.items() if by == index),
                evidence=sums.evidence(index, described, totals.ranges, output_error),
                input_peaks=tuple(sums.input_peaks),
                macs=sums.outputs * sums.fan_in,
            )

        return tuple(map(measured, range(len(described)), described, totals.layers))

    def notes(self) -> list[str]:
        totals, outputs = self._totals, self._totals.outputs
        notes = [*self._budget.notes.values(), *[_UNLIKE_RANKS] * totals.has_unlike_ranks]
        notes += [
            f"{name} differs in shape between the models, and is left out." for name in outputs.mismatched
        ]
        masked = [f"Masked and non-finite values of {name} are left out." for name in outputs.masked]
        notes += [_PADDED] if outputs.has_padding else masked
        if totals.batches and not outputs.total.count:
            notes.append(_NOT_FINITE if outputs.masked else _NO_FLOAT_OUTPUT)
        elif self.takes("impact"):
            if unmeasured := sum(self._impact.energy(index) is None for index in range(len(totals.layers))):
                notes.append(f"No gradient reaches {unmeasured} layers, so their impact is not measured.")
            if reason := self._impact.failure:
                notes.append(f"Impact comes from exact runs alone, since the backward pass failed: {reason}")
        elif self.takes("local"):
            wiped = self.output().wiped
            notes += [f"Part of {each.output} is wiped out. Impact would tell by what." for each in wiped]
        unblamed = (each.output for each, layer in self._wiped_by.items() if layer is None)
        notes += [f"Part of {name} is wiped out, but by no single layer." for name in unblamed]
        return sorted(notes)
