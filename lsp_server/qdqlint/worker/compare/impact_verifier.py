"""The exact runs that follow the last batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, product
from typing import TypeVar

from qdqlint.report import WipedSlices
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.report.output import Loss
from qdqlint.worker.compare.exact_run_picker import MOST_EXACT_RUNS, ExactRunPicker
from qdqlint.worker.compare.impact import ExactRun, Impact
from qdqlint.worker.compare.model_pair import ModelPair, Site
from qdqlint.worker.compare.outputs import positions_of, total_noise
from qdqlint.worker.compare.predictions import total_divergence
from qdqlint.worker.compare.probes import Probes
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.resumable_pass import ResumablePass
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, Outputs
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.totals import Totals
from qdqlint.worker.compare.trace import NoiseTrace, float_pass

T = TypeVar("T")

_ALARMING_DB = 23.0
"""A layer that alone seems to take the output under this is about to be reported, or to just escape that."""
_MOST_ALARMING = 5
_NONLINEAR_DB = 10.0
"""Below this local SQNR an error is no small perturbation, and a gradient says little about it."""
_MOST_NONLINEAR = 8
_MIXED_RANGES = 8.0
_BLAME_BATCHES = 2
_REPLAY_COST = 0.15
"""The part of a pass that an exact run takes even for the last layer."""


@dataclass(frozen=True)
class ImpactVerifier:
    """Checks the worst estimates of impact by exact runs, and finds the layer that wipes out an output.

    Every rank decides alike, from the merged totals, and does the runs of the batches that it holds.
    """

    models: ModelPair
    totals: Totals
    impacts: Mapping[Loss, Impact]
    batches: Mapping[int, Callable[[], Batch]]
    """Loads each of this rank's batches, by its seed."""
    references: Mapping[int, Outputs]
    """The float outputs of those batches, where they were kept."""
    ranks: RankGroup

    def confirm_impact(self, is_frugal: bool) -> None:
        masked = {site.layer for site, ranges in self.totals.ranges.items() if ranges.mask is not None}
        broken = [each for each in self._worst_first if self._local_db(each) < _NONLINEAR_DB]
        nonlinear = broken[:_MOST_NONLINEAR] + sorted(masked)
        outputs, squared = self.totals.outputs, self.impacts["squared-error"]
        limit = outputs.total.signal * noise_ratio(_ALARMING_DB)
        alarming = [each for each in squared.ranked()[:_MOST_ALARMING] if squared.estimate(each) > limit]
        loss = outputs.predictions.divergence if outputs.loss == "kl" else outputs.total.noise
        picker = ExactRunPicker(self.impacts[outputs.loss], self._run_on_all_ranks, self._costs)
        if is_frugal:
            picker.confirm_frugally(nonlinear, self._worst_first, loss)
        else:
            picker.confirm(nonlinear, alarming, self._worst_first, loss)

    def layer_that_wipes(self, wiped: WipedSlices) -> int | None:
        site = self._site_that_wipes(wiped, list(self.batches)[:_BLAME_BATCHES])
        found = self.ranks.gather(self._layer_to_change(site) if site else None)
        return next((layer for layer in found if layer is not None), None)

    @cached_property
    def _costs(self) -> list[float]:
        """Of each layer's exact run, in passes: it computes only that layer and those after it."""
        work = [sums.outputs * (sums.fan_in or 1) for sums in self.totals.layers]
        total = max(1, sum(work))
        remaining = reversed(list(accumulate(reversed(work))))
        return [_REPLAY_COST + (1 - _REPLAY_COST) * each / total for each in remaining]

    @cached_property
    def _worst_first(self) -> list[int]:
        return sorted(range(len(self.totals.layers)), key=self._local_db)

    def _local_db(self, layer: int) -> float:
        local = self.totals.layers[layer].local
        return sqnr_db(local.signal, local.noise)

    def _run_on_all_ranks(self, runs: Sequence[ExactRun]) -> dict[ExactRun, float]:
        """Gives the loss that the runs were picked by. A language model's squared error comes with it."""
        own = self._run_exactly(self._losses, [run for run in runs if run[1] in self.batches])
        results = {run: losses for found in self.ranks.gather(own) for run, losses in found.items()}
        if (loss := self.totals.outputs.loss) == "kl":
            self.impacts["squared-error"].add_results({run: x["squared-error"] for run, x in results.items()})
        return {run: losses[loss] for run, losses in results.items()}

    def _losses(self, batch: Batch, reference: Outputs, other: Outputs) -> dict[Loss, float]:
        losses: dict[Loss, float] = {"squared-error": total_noise(reference, other)}
        if self.totals.outputs.loss == "kl":
            logits = Tokens(self.models.signature, batch).logits_among(reference)
            assert logits
            losses["kl"] = total_divergence(reference[logits], other[logits])
        return losses

    def _run_exactly(
        self, measure: Callable[[Batch, Outputs, Outputs], T], runs: Sequence[ExactRun]
    ) -> dict[ExactRun, T]:
        exact, comparable = {}, self.totals.outputs.comparable
        for seed in sorted({seed for _, seed in runs}):
            layers = [layer for layer, each in runs if each == seed]
            # Recording the float pass pays only if several runs resume from it.
            resumes = sum(1 - self._costs[layer] for layer in layers) >= 1
            known = None if resumes else self.references.get(seed)
            batch = self.batches[seed]()
            recorded = ResumablePass(self.models, batch, seed, known)
            reference = comparable(recorded.reference)
            for layer in layers:
                exact[layer, seed] = measure(batch, reference, comparable(recorded.with_only(layer)))
        return exact

    def _site_that_wipes(self, wiped: WipedSlices, seeds: Sequence[int]) -> Site | None:
        """Probes the lost slices alone, or where no gradient leaves them, runs the layers one by one."""
        name, impact = wiped.output, Impact(self.models.layers)
        for seed in () if self.impacts["squared-error"].failure else seeds:
            trace = NoiseTrace()
            output = float_pass(self.models, self.batches[seed](), seed, trace, gradients=True)[name]
            probes = Probes({name: output}, len(seeds), seed, {name: positions_of(wiped, output)})
            impact.add(trace.noises, probes, seed)
        if any(impact.by_site.values()):
            return max(impact.by_site, key=impact.by_site.__getitem__)

        exact: dict[int, float] = defaultdict(float)
        runs = list(product(self._worst_first[:MOST_EXACT_RUNS], seeds))
        for (suspect, _), noise in self._run_exactly(partial(_noise_in, wiped), runs).items():
            exact[suspect] += noise
        layer = max(exact, key=exact.__getitem__, default=None)
        if layer is None or not exact[layer]:
            return None
        sums = self.totals.layers[layer]
        return sums.output_site or next(site for site in sums.sites if site.layer == layer)

    def _layer_to_change(self, site: Site) -> int:
        # Where a cat makes small and large values share an observer, the cat is what to change.
        for index, sums in enumerate(self.totals.layers):
            is_mixed = sums.input_peaks and max(sums.input_peaks) > _MIXED_RANGES * min(sums.input_peaks)
            if is_mixed and self.models.layers[index].fqn in site.shared_with:
                return index
        return site.layer


def _noise_in(wiped: WipedSlices, _: Batch, reference: Outputs, other: Outputs) -> float:
    want, got = reference[wiped.output], other[wiped.output]
    return energy((got - want)[positions_of(wiped, want)].float())
