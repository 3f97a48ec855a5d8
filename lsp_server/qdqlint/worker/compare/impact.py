"""How much of the output error each layer makes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from qdqlint.report import Layer
from qdqlint.worker.compare.outputs import counted_positions
from qdqlint.worker.compare.probes import Probes
from qdqlint.worker.compare.readings import Readings, Steps
from qdqlint.worker.compare.statistics import energy_parts, total
from qdqlint.worker.compare.subject import Site
from qdqlint.worker.compare.trace import Noise

MOST_EXACT_RUNS = 48
_TOP = 3
_WORTH_CONFIRMING = 0.2
_LISTED = 10
"""Spare runs go to the question of which layers are among this many worst."""
_DOUBT = 3.0
"""An estimate within this factor of the last listed one may be on the wrong side of it."""
_LOPSIDED = 2.5
"""A batch that makes this many times its part of an estimate mostly has one clipped sample to show for it."""
_MOST_LOPSIDED = 8
_PASSES_PER_LAYER = 0.15
"""The budget for probes and exact runs together. Brute force takes one pass per layer."""
_MOST_CLOSE_CALLS = 16
"""Or time would grow with the square of the model's depth, for a ranking of layers that are much alike."""
_TRACE_PASSES = 2
_SPOT_CHECKS = 8
"""Of more batches than this, only these are run exactly, and correct the estimate for the others."""
_USELESS = 5.0
"""An estimate that its spot checks find off by this factor is replaced on every batch."""
_MISSED = 2.0
"""An exact run that is this many times its estimate shows that the error meets something far from linear."""
_NEARLY_MISSED = 1.5
_UNEXPLAINED = 4.0
"""The real error may be this many times the sum of the layers' before we distrust every estimate."""
_SEARCH_STEP = 8

Trial = tuple[int, int]
"""A layer and the seed of a batch."""


class Impact:
    """Squared output error by layer and by site: estimated from probes, and exact where that was run.

    `planned` is about how many batches will come, which sets how many probes each one gets.
    """

    def __init__(self, layers: Sequence[Layer], planned: int) -> None:
        self._is_convolution = [layer.op.startswith("conv") for layer in layers]
        self._probes = 0
        self.planned = planned
        self._seeds: list[int] = []
        self._estimates: dict[Trial, float] = defaultdict(float)
        self._results: dict[Trial, float] = {}
        self._corrections: dict[int, float] = {}
        """Exact over estimated, for the layers whose spot checks have run."""
        self._noisy: set[int] = set()
        self.by_site: dict[Site, float] = defaultdict(float)
        self.failure: str | None = None
        """Why a backward pass failed."""

    def add(
        self,
        noises: Sequence[Noise],
        outputs: Mapping[str, Tensor],
        seed: int,
        counted: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`counted` narrows outputs to some positions. By default, all count that are not masked."""
        self._seeds.append(seed)
        readings = Readings()
        readings.take(self._finding_noisy(noises))
        if outputs and not self.failure:
            probes = Probes(outputs, counted or counted_positions(outputs), self.planned, seed)
            self._probes = max(self._probes, probes.count)
            try:
                for gradients in probes.gradients([noise.edge for noise in noises]):
                    readings.take(self._adding_probe(probes, noises, gradients))
                    readings.finish()
                    del gradients  # Or two sets of them would be alive during the next backward pass.
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._fail(str(error).partition("\n")[0])
        readings.finish()

    def _fail(self, reason: str) -> None:
        # Estimates that lack some batches cannot stand beside exact runs over all of them.
        self._estimates.clear()
        self.failure = reason

    def _finding_noisy(self, noises: Sequence[Noise]) -> Steps[None]:
        unknown = [noise for noise in noises if noise.site.layer not in self._noisy]
        energies = yield [energy_parts(noise.error) for noise in unknown]
        self._noisy.update(
            noise.site.layer for noise, parts in zip(unknown, energies, strict=True) if total(parts)
        )

    def _adding_probe(
        self, probes: Probes, noises: Sequence[Noise], gradients: Sequence[Tensor | None]
    ) -> Steps[None]:
        def project(index: int, clean: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Tensor:
            noise, gradient = reached[index]
            return probes.project(clean(gradient), clean(noise.error), self._channel_dim(noise.site))

        reached = [
            (noise, found) for noise, found in zip(noises, gradients, strict=True) if found is not None
        ]
        projections = list((yield list(map(project, range(len(reached))))))
        # An infinite error at a masked position meets a zero gradient.
        spoiled = [index for index, found in enumerate(projections) if not found.isfinite().all()]
        cleaned = yield [project(index, lambda tensor: tensor.nan_to_num(0, 0, 0)) for index in spoiled]
        for index, projection in zip(spoiled, cleaned, strict=True):
            projections[index] = projection

        by_layer: dict[int, list[Tensor]] = defaultdict(list)
        for (noise, _), projection in zip(reached, projections, strict=True):
            self.by_site[noise.site] += probes.energy([projection])
            by_layer[noise.site.layer].append(projection)
        for layer, together in by_layer.items():
            self._estimates[layer, self._seeds[-1]] += probes.energy(together)

    def _channel_dim(self, site: Site) -> int:
        if site.role != "weight":
            return site.channel_dim
        # A weight's error is taken at its layer's output.
        return 1 if self._is_convolution[site.layer] else -1

    def merge(self, other: Impact, own_site: Callable[[Site], Site]) -> None:
        """Before any exact run."""
        self._seeds += other._seeds
        self._probes = max(self._probes, other._probes)
        self._noisy |= other._noisy
        self._estimates.update(other._estimates)
        for site, harm in other.by_site.items():
            self.by_site[own_site(site)] += harm
        if reason := self.failure or other.failure:
            self._fail(reason)

    def energy(self, layer: int) -> float | None:
        """None for a layer that makes noise which neither a gradient nor an exact run has followed."""
        factor = self._corrections.get(layer, 1.0)
        energy = sum(self._results.get(each, factor * self._estimates[each]) for each in self._trials(layer))
        is_blind = layer in self._noisy and not self.is_exact(layer) and not 0 < energy < math.inf
        return None if is_blind else energy

    def is_exact(self, layer: int) -> bool:
        return bool(self._seeds) and all(trial in self._results for trial in self._trials(layer))

    def _trials(self, layer: int) -> list[Trial]:
        return [(layer, seed) for seed in self._seeds]

    def _estimate(self, layer: int) -> float:
        return sum(self._estimates[trial] for trial in self._trials(layer))

    def confirm(
        self,
        run_exactly: Callable[[Sequence[Trial]], Mapping[Trial, float]],
        nonlinear: Sequence[int],
        worst_first: Sequence[int],
        real_noise: float,
        costs: Sequence[float],
    ) -> None:
        """Replaces the largest and the doubtful estimates.

        `nonlinear` layers defeat a gradient. `costs` are those of each layer's exact run, in passes.
        """
        self._seeds.sort()
        # The budget is that of the spot checks, however many batches there are.
        checked = len(self._spots(0))
        worthwhile = _WORTH_CONFIRMING * self._total() if len(self._noisy) > _TOP else 0.0
        largest = sorted(sorted(self._noisy), key=self._estimate, reverse=True)[:_TOP]
        top = largest[:1] + [each for each in largest[1:] if self._estimate(each) >= worthwhile]
        blind = [layer for layer in worst_first if self.energy(layer) is None]
        spare = _PASSES_PER_LAYER * len(self._noisy) - _TRACE_PASSES - self._probes

        def cost(trials: Iterable[Trial]) -> float:
            return sum(costs[trial[0]] for trial in trials if trial not in self._results) / checked

        def run(trials: Iterable[Trial], wanted: Sequence[int] = ()) -> bool:
            nonlocal spare
            pending = set(trials) - self._results.keys()
            spare -= 1 + cost(pending)  # One pass is the float reference.
            for layer in self._with_room(wanted):
                more = set(self._spots(layer)) - pending
                if cost(more) <= spare:
                    spare -= cost(more)
                    pending |= more
            pending -= self._results.keys()
            self._add_results(run_exactly(sorted(pending)))
            return bool(pending)

        def spots(layers: Sequence[int]) -> list[Trial]:
            return [trial for layer in self._with_room(layers) for trial in self._spots(layer)]

        def whole(layers: Sequence[int]) -> list[Trial]:
            return [trial for layer in self._with_room(layers) for trial in self._trials(layer)]

        run([*spots(top), *whole([*nonlinear, *blind]), *self._lopsided()])
        run(
            spots(self._before_misses(top, _MISSED)),
            wanted=[*self._before_misses(top, _NEARLY_MISSED), *largest, *self._near_the_cut()],
        )
        useless = [each for each, factor in self._corrections.items() if not 1 / _USELESS < factor < _USELESS]
        run(trial for layer in useless for trial in self._trials(layer))
        # Some of the error may take a path that has no gradient, beside one that has.
        while not real_noise <= _UNEXPLAINED * self._total():
            if not run(whole(self._unconfirmed(worst_first)[:_SEARCH_STEP])):
                break

    def _add_results(self, results: Mapping[Trial, float]) -> None:
        self._results.update(results)
        for layer in sorted({layer for layer, _ in results}):
            spots = self._spots(layer)
            if all(trial in self._results for trial in spots):
                exact, estimate = (
                    sum(map(each.__getitem__, spots)) for each in (self._results, self._estimates)
                )
                self._corrections[layer] = exact / estimate if estimate else math.inf

    def _spots(self, layer: int) -> list[Trial]:
        return self._trials(layer)[:_SPOT_CHECKS]

    def _with_room(self, layers: Sequence[int]) -> list[int]:
        return self._unconfirmed(layers)[: max(0, MOST_EXACT_RUNS - len(self._corrections))]

    def _before_misses(self, layers: Sequence[int], factor: float) -> list[int]:
        """What bends one layer's error bends that of the layer just before it, which passes the same way."""
        missed = (layer for layer in layers if (self.energy(layer) or 0) > factor * self._estimate(layer))
        return [each for layer in missed for each in self._unconfirmed(range(layer))[-1:]]

    def _near_the_cut(self) -> list[int]:
        """The layers that may or may not be among the worst, the closest call first."""
        sizes = {layer: math.log(energy) for layer in sorted(self._noisy) if (energy := self.energy(layer))}
        if len(sizes) <= _LISTED:
            return []
        cut = sum(sorted(sizes.values(), reverse=True)[_LISTED - 1 : _LISTED + 1]) / 2
        near = [layer for layer, size in sizes.items() if abs(size - cut) < math.log(_DOUBT)]
        return sorted(near, key=lambda layer: abs(sizes[layer] - cut))[:_MOST_CLOSE_CALLS]

    def _lopsided(self) -> list[Trial]:
        """The batches on which close calls rest. A few probes say little about one sample."""
        found = []
        for layer in self._near_the_cut():
            trial = max(self._trials(layer), key=self._estimates.__getitem__)
            if self._estimates[trial] * len(self._seeds) > _LOPSIDED * self._estimate(layer):
                found.append(trial)
        return found[:_MOST_LOPSIDED]

    def _unconfirmed(self, layers: Sequence[int]) -> list[int]:
        return [
            each for each in dict.fromkeys(layers) if each in self._noisy and each not in self._corrections
        ]

    def _total(self) -> float:
        return sum(self.energy(layer) or 0.0 for layer in self._noisy)

    def shares(self, layers: int) -> list[float | None]:
        energies = [self.energy(layer) for layer in range(layers)]
        if any(energy is not None and not math.isfinite(energy) for energy in energies):
            energies = [None if energy is None else float(not math.isfinite(energy)) for energy in energies]
        total = sum(filter(None, energies))
        return [None if energy is None else energy / total if total else 0.0 for energy in energies]
