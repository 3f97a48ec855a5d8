"""The comparison: batches go in one at a time, and layers with their figures come out."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from qdqlint.report import Layer, Output, WipedSlices
from qdqlint.report.figures import sqnr_db
from qdqlint.report.fingerprint import Fingerprint
from qdqlint.report.messages import MEASURES, Measure
from qdqlint.worker.compare.confirming import Confirmation, Outputs
from qdqlint.worker.compare.layer_sums import LayerSums
from qdqlint.worker.compare.memory import Allowance
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.rank_group import RankGroup, SingleRank
from qdqlint.worker.compare.tally import Tally
from qdqlint.worker.compare.tensors import Batch, float_outputs, same_randomness
from qdqlint.worker.compare.trace import float_pass
from qdqlint.worker.compare.watch import Watch

_KEPT_OUTPUTS = 1 << 19
"""The values of float outputs that are kept in all, each of which spares an exact run its reference pass."""
_NO_FLOAT_OUTPUT = "The model has no floating-point output to compare, so impact is not measured."
_NOT_FINITE = (
    "The float model's own output is all NaN or inf, so there is nothing to compare. "
    "The fault lies in its weights or inputs, not in quantization."
)
_UNLIKE_RANKS = (
    "The ranks arrived at different scales, so the figures are those of their models taken together."
)


class Measurement:
    """`planned` is about how many batches will come, which sets how many probes each one gets.

    The output is always compared, even with no `measures`.
    """

    def __init__(
        self,
        models: ModelPair,
        planned: int,
        measures: Iterable[Measure] = MEASURES,
        memory_limit_mb: int | None = None,
    ) -> None:
        self._models = models
        self._allowance = Allowance(measures, memory_limit_mb)
        self._tally = Tally(models.layers, max(1, planned))
        self._ranks: RankGroup = SingleRank()
        self._seeds: list[int] = []
        self._references: dict[int, Outputs] = {}
        self._room = _KEPT_OUTPUTS
        self._wipes: dict[int, list[WipedSlices]] = defaultdict(list)
        self._unblamed: set[str] = set()
        if self.takes("weight"):
            with torch.no_grad():
                self._tally.add_weights(models.weights)

    def takes(self, measure: Measure) -> bool:
        return measure in self._allowance.measures

    @property
    def can_probe_candidates(self) -> bool:
        return self._allowance.probes_candidates

    def expect(self, planned: int) -> None:
        self._tally.impact.planned = max(1, planned)

    def add(self, batch: Batch, seed: int | None = None) -> None:
        """`seed` is the batch's alone, and decides its probes."""
        seed = len(self._seeds) if seed is None else seed
        self._allowance.admit(self._models, batch, seed)
        tally, watch = self._tally, Watch(self._tally, self._allowance.measures)
        reference = float_pass(self._models, batch, seed, watch, gradients=self.takes("impact"))
        with torch.no_grad(), same_randomness(seed, batch):
            quantized = float_outputs(self._models.run_quantized(batch, watch.quantized_call))
            tally.outputs.add(reference, quantized)
            tally.fingerprint.add(reference.values())
        del quantized
        watch.readings.finish()
        tally.batches += 1
        self._seeds.append(seed)
        if self.takes("impact"):
            self._keep(reference, seed)
            try:
                tally.impact.add(watch.trace.noises, tally.outputs.comparable(reference), seed)
            except torch.OutOfMemoryError:
                self._allowance.give_up("impact", "its backward pass ran out of memory")

    def _keep(self, reference: Outputs, seed: int) -> None:
        if (size := sum(output.numel() for output in reference.values())) <= self._room:
            self._room -= size
            self._references[seed] = {name: output.detach().clone() for name, output in reference.items()}

    def pool(self, ranks: RankGroup) -> None:
        """Merges the statistics of all ranks, after the last batch."""
        self._ranks = ranks
        (self._tally, self._allowance), *others = ranks.gather((self._tally, self._allowance))
        for tally, allowance in others:
            self._tally.merge(tally)
            self._allowance.merge(allowance)

    def confirm(self, batches: Sequence[Batch]) -> None:
        """Runs the doubtful and the worst layers exactly. `batches` are those that were added, in order."""
        if not self._has_impact:
            return
        by_seed = {seed: partial(batches.__getitem__, index) for index, seed in enumerate(self._seeds)}
        confirmation = Confirmation(self._models, self._tally, by_seed, self._references, self._ranks)
        confirmation.confirm_impact()
        for wiped in self._tally.outputs.wiped():
            if (layer := confirmation.layer_that_wipes(wiped)) is None:
                self._unblamed.add(wiped.output)
            else:
                self._wipes[layer].append(wiped)

    @property
    def _has_impact(self) -> bool:
        return self.takes("impact") and self._tally.outputs.total.count > 0

    def output(self) -> Output:
        outputs = self._tally.outputs
        is_void = bool(outputs.masked) and not outputs.total.count
        return dataclasses.replace(outputs.output(), wiped=tuple(outputs.wiped()), is_void=is_void)

    def fingerprint(self) -> Fingerprint:
        return self._tally.fingerprint.fingerprint()

    def layers(self) -> tuple[Layer, ...]:
        described, tally, impact = self._models.layers, self._tally, self._tally.impact
        signal, judged = tally.outputs.total.signal, self._has_impact
        shares = impact.shares(len(described)) if judged else [None] * len(described)
        harm = impact.by_site if judged else {}

        def measured(index: int, layer: Layer, sums: LayerSums) -> Layer:
            alone = impact.energy(index) if judged else None
            return dataclasses.replace(
                layer,
                local=sums.local.error(),
                propagated=sums.propagated.error() if self.takes("propagated") else None,
                weight=sums.weight.error(),
                impact=shares[index],
                alone_sqnr_db=None if alone is None else sqnr_db(signal, alone),
                alone_is_exact=impact.is_exact(index),
                wipes=tuple(self._wipes.get(index, ())),
                evidence=sums.evidence(index, described, tally.ranges, harm),
                input_peaks=tuple(sums.input_peaks),
                macs=sums.outputs * sums.fan_in,
            )

        return tuple(map(measured, range(len(described)), described, tally.layers))

    def notes(self) -> list[str]:
        tally, outputs = self._tally, self._tally.outputs
        notes = [*self._allowance.notes.values(), *[_UNLIKE_RANKS] * tally.has_unlike_ranks]
        notes += [
            f"{name} differs in shape between the models, and is left out." for name in outputs.mismatched
        ]
        notes += [f"Masked and non-finite values of {name} are left out." for name in outputs.masked]
        if tally.batches and not outputs.total.count:
            notes.append(_NOT_FINITE if outputs.masked else _NO_FLOAT_OUTPUT)
        elif self.takes("impact"):
            if blind := sum(tally.impact.energy(index) is None for index in range(len(tally.layers))):
                notes.append(f"No gradient reaches {blind} layers, so their impact is not measured.")
            if reason := tally.impact.failure:
                notes.append(f"Impact comes from exact runs alone, since the backward pass failed: {reason}")
        elif self.takes("local"):
            notes += [
                f"Part of {each.output} is wiped out. Impact would tell by what." for each in outputs.wiped()
            ]
        notes += [f"Part of {name} is wiped out, but by no single layer." for name in self._unblamed]
        return sorted(notes)
