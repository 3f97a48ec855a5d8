"""The exact runs that follow the last batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, product

from qdqlint.report import WipedSlices
from qdqlint.report.figures import sqnr_db
from qdqlint.worker.compare.exact_run_picker import MOST_EXACT_RUNS, ExactRunPicker
from qdqlint.worker.compare.impact import ExactRun, Impact
from qdqlint.worker.compare.model_pair import ModelPair, Site
from qdqlint.worker.compare.outputs import positions_of, total_noise
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.resumable_pass import ResumablePass
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, Outputs
from qdqlint.worker.compare.totals import Totals
from qdqlint.worker.compare.trace import NoiseTrace, float_pass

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
    impact: Impact
    batches: Mapping[int, Callable[[], Batch]]
    """Loads each of this rank's batches, by its seed."""
    references: Mapping[int, Outputs]
    """The float outputs of those batches, where they were kept."""
    ranks: RankGroup

    def confirm_impact(self) -> None:
        masked = {site.layer for site, ranges in self.totals.ranges.items() if ranges.mask is not None}
        broken = [each for each in self._worst_first if self._local_db(each) < _NONLINEAR_DB]
        nonlinear = broken[:_MOST_NONLINEAR] + sorted(masked)
        picker = ExactRunPicker(self.impact, self._run_on_all_ranks, self._costs)
        picker.confirm(nonlinear, self._worst_first, self.totals.outputs.total)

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
        own = self._run_exactly(total_noise, [run for run in runs if run[1] in self.batches])
        return {run: noise for found in self.ranks.gather(own) for run, noise in found.items()}

    def _run_exactly(
        self, noise: Callable[[Outputs, Outputs], float], runs: Sequence[ExactRun]
    ) -> dict[ExactRun, float]:
        exact, comparable = {}, self.totals.outputs.comparable
        for seed in sorted({seed for _, seed in runs}):
            layers = [layer for layer, batch in runs if batch == seed]
            # Recording the float pass pays only if several runs resume from it.
            resumes = sum(1 - self._costs[layer] for layer in layers) >= 1
            known = None if resumes else self.references.get(seed)
            recorded = ResumablePass(self.models, self.batches[seed](), seed, known)
            reference = comparable(recorded.reference)
            for layer in layers:
                exact[layer, seed] = noise(reference, comparable(recorded.with_only(layer)))
        return exact

    def _site_that_wipes(self, wiped: WipedSlices, seeds: Sequence[int]) -> Site | None:
        """Probes the lost slices alone, or where no gradient leaves them, runs the layers one by one."""
        name, impact = wiped.output, Impact(self.models.layers, len(seeds))
        for seed in seeds:
            trace = NoiseTrace()
            output = float_pass(self.models, self.batches[seed](), seed, trace, gradients=True)[name]
            impact.add(trace.noises, {name: output}, seed, {name: positions_of(wiped, output)})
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


def _noise_in(wiped: WipedSlices, reference: Outputs, other: Outputs) -> float:
    want, got = reference[wiped.output], other[wiped.output]
    return energy((got - want)[positions_of(wiped, want)].float())
