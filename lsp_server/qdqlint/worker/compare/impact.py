"""How much of the output error each layer makes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from qdqlint.report import Layer
from qdqlint.worker.compare.outputs import counted_positions
from qdqlint.worker.compare.probes import Probes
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
_TRACE_PASSES = 2
_MISSED = 2.0
"""An exact run that is this many times its estimate shows that the error meets something far from linear."""
_NEARLY_MISSED = 1.5
_UNEXPLAINED = 4.0
"""The real error may be this many times the sum of the layers' before we distrust every estimate."""
_SEARCH_STEP = 8

Trial = tuple[int, int]
"""A layer and the index of a batch."""


class Impact:
    """Squared output error by layer and by site: estimated from probes, and exact where that was run.

    `planned` is about how many batches will come, which sets how many probes each one gets.
    """

    def __init__(self, layers: Sequence[Layer], planned: int) -> None:
        self._layers = layers
        self._probes = 0
        self._planned = planned
        self._batches = 0
        self._estimates: dict[Trial, float] = defaultdict(float)
        self._results: dict[Trial, float] = {}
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
        self._batches += 1
        for noise in noises:
            if noise.site.layer not in self._noisy and noise.error.any():
                self._noisy.add(noise.site.layer)
        if not outputs or self.failure:
            return
        probes = Probes(outputs, counted or counted_positions(outputs), self._planned, seed)
        self._probes = max(self._probes, probes.count)
        try:
            for gradients in probes.gradients([noise.edge for noise in noises]):
                self._add_probe(probes, noises, gradients)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Estimates that lack some batches cannot stand beside exact runs over all of them.
            self._estimates.clear()
            self.failure = str(error).partition("\n")[0]

    def _add_probe(self, probes: Probes, noises: Sequence[Noise], gradients: Sequence[Tensor | None]) -> None:
        by_layer: dict[int, list[Tensor]] = defaultdict(list)
        for noise, gradient in zip(noises, gradients, strict=True):
            if gradient is None:
                continue
            project = partial(probes.project, channel_dim=self._channel_dim(noise.site))
            projection = project(gradient, noise.error)
            if not projection.isfinite().all():
                # An infinite error at a masked position meets a zero gradient.
                projection = project(gradient.nan_to_num(0, 0, 0), noise.error.nan_to_num(0, 0, 0))
            self.by_site[noise.site] += probes.energy([projection])
            by_layer[noise.site.layer].append(projection)
        for layer, projections in by_layer.items():
            self._estimates[layer, self._batches - 1] += probes.energy(projections)

    def _channel_dim(self, site: Site) -> int:
        if site.role != "weight":
            return site.channel_dim
        # A weight's error is taken at its layer's output.
        return 1 if self._layers[site.layer].op.startswith("conv") else -1

    def energy(self, layer: int) -> float | None:
        """None for a layer that makes noise which neither a gradient nor an exact run has followed."""
        energy = sum(self._results.get(trial, self._estimates[trial]) for trial in self._trials(layer))
        is_blind = layer in self._noisy and not self.is_exact(layer) and not 0 < energy < math.inf
        return None if is_blind else energy

    def is_exact(self, layer: int) -> bool:
        return bool(self._batches) and all(trial in self._results for trial in self._trials(layer))

    def _trials(self, layer: int) -> list[Trial]:
        return [(layer, batch) for batch in range(self._batches)]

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
        total = self._total()
        largest = sorted(self._noisy, key=self._estimate, reverse=True)[:_TOP]
        top = largest[:1] + [each for each in largest if self._estimate(each) >= _WORTH_CONFIRMING * total]
        blind = [layer for layer in worst_first if self.energy(layer) is None]
        spare = _PASSES_PER_LAYER * len(self._noisy) - _TRACE_PASSES - self._probes

        def cost(trials: Iterable[Trial]) -> float:
            return sum(costs[trial[0]] for trial in trials if trial not in self._results) / self._batches

        def run(needed: Sequence[int], wanted: Sequence[int] = (), single: Sequence[Trial] = ()) -> bool:
            nonlocal spare
            room = MOST_EXACT_RUNS - sum(map(self.is_exact, self._noisy))
            layers = self._unconfirmed(needed)[:room]
            pending = {*single, *(trial for layer in layers for trial in self._trials(layer))}
            spare -= 1 + cost(pending)  # One pass is the float reference.
            for layer in self._unconfirmed(wanted)[: room - len(layers)]:
                more = set(self._trials(layer)) - pending
                if cost(more) <= spare:
                    spare -= cost(more)
                    pending |= more
            pending -= self._results.keys()
            self._results.update(run_exactly(sorted(pending)))
            return bool(pending)

        run([*top, *nonlinear, *blind], single=self._lopsided())
        run(
            self._before_misses(top, _MISSED),
            wanted=[*self._before_misses(top, _NEARLY_MISSED), *largest, *self._near_the_cut()],
        )
        # Some of the error may take a path that has no gradient, beside one that has.
        while not real_noise <= _UNEXPLAINED * self._total():
            if not run(self._unconfirmed(worst_first)[:_SEARCH_STEP]):
                break

    def _before_misses(self, layers: Sequence[int], factor: float) -> list[int]:
        """What bends one layer's error bends that of the layer just before it, which passes the same way."""
        missed = (layer for layer in layers if (self.energy(layer) or 0) > factor * self._estimate(layer))
        return [each for layer in missed for each in self._unconfirmed(range(layer))[-1:]]

    def _near_the_cut(self) -> list[int]:
        """The layers that may or may not be among the worst, the closest call first."""
        sizes = {layer: math.log(energy) for layer in self._noisy if (energy := self.energy(layer))}
        if len(sizes) <= _LISTED:
            return []
        cut = sum(sorted(sizes.values(), reverse=True)[_LISTED - 1 : _LISTED + 1]) / 2
        near = [layer for layer, size in sizes.items() if abs(size - cut) < math.log(_DOUBT)]
        return sorted(near, key=lambda layer: abs(sizes[layer] - cut))

    def _lopsided(self) -> list[Trial]:
        """The batches on which close calls rest. A few probes say little about one sample."""
        found = []
        for layer in self._near_the_cut():
            trial = max(self._trials(layer), key=self._estimates.__getitem__)
            if self._estimates[trial] * self._batches > _LOPSIDED * self._estimate(layer):
                found.append(trial)
        return found[:_MOST_LOPSIDED]

    def _unconfirmed(self, layers: Sequence[int]) -> list[int]:
        return [layer for layer in dict.fromkeys(layers) if layer in self._noisy and not self.is_exact(layer)]

    def _total(self) -> float:
        return sum(self.energy(layer) or 0.0 for layer in self._noisy)

    def shares(self, layers: int) -> list[float | None]:
        energies = [self.energy(layer) for layer in range(layers)]
        if any(energy is not None and not math.isfinite(energy) for energy in energies):
            energies = [None if energy is None else float(not math.isfinite(energy)) for energy in energies]
        total = sum(filter(None, energies))
        return [None if energy is None else energy / total if total else 0.0 for energy in energies]
