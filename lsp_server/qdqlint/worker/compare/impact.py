"""How much of the output error each layer makes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from qdqlint.worker.compare.outputs import counted_positions
from qdqlint.worker.compare.probes import Probes
from qdqlint.worker.compare.subject import Site
from qdqlint.worker.compare.trace import Noise

MOST_EXACT_RUNS = 48
_TOP = 3
_WORTH_CONFIRMING = 0.1
_MISSED = 2.0
"""An exact run that is this many times its estimate shows that the error meets something far from linear."""
_UNEXPLAINED = 4.0
"""The real error may be this many times the sum of the layers' before we distrust every estimate."""
_SEARCH_STEP = 8


class Impact:
    """Squared output error by layer and by site: estimated from probes, and exact where that was run.

    `planned` is about how many batches will come, which sets how many probes each one gets.
    """

    def __init__(self, planned: int) -> None:
        self._planned = planned
        self._estimates: dict[int, float] = defaultdict(float)
        self._noisy: set[int] = set()
        self.by_site: dict[Site, float] = defaultdict(float)
        self.exact: dict[int, float] = {}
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
        for noise in noises:
            if noise.site.layer not in self._noisy and noise.error.any():
                self._noisy.add(noise.site.layer)
        if not outputs or self.failure:
            return
        probes = Probes(outputs, counted or counted_positions(outputs), self._planned, seed)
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
        # A layer's errors may cancel or reinforce each other, so they add up before they are squared.
        sums: dict[tuple[int, int], Tensor] = {}
        for noise, gradient in zip(noises, gradients, strict=True):
            if gradient is None:
                continue
            projection = probes.project(gradient, noise.error)
            if not projection.isfinite().all():
                # An infinite error at a masked position meets a zero gradient.
                projection = probes.project(gradient.nan_to_num(0, 0, 0), noise.error.nan_to_num(0, 0, 0))
            self.by_site[noise.site] += projection.square().sum().item()
            key = noise.site.layer, len(projection)
            sums[key] = sums.get(key, 0) + projection
        for (layer, _), total in sums.items():
            self._estimates[layer] += total.square().sum().item()

    def energy(self, layer: int) -> float | None:
        """None for a layer that makes noise which neither a gradient nor an exact run has followed."""
        if layer in self.exact:
            return self.exact[layer]
        is_blind = layer in self._noisy and not 0 < self._estimates[layer] < math.inf
        return None if is_blind else self._estimates[layer]

    def confirm(
        self,
        run_exactly: Callable[[Sequence[int]], Mapping[int, float]],
        nonlinear: Sequence[int],
        worst_first: Sequence[int],
        real_noise: float,
    ) -> None:
        """Replaces the largest and the doubtful estimates. `nonlinear` layers defeat a gradient."""
        total = self._total()
        largest = sorted(self._noisy, key=lambda layer: -self._estimates[layer])[:_TOP]
        top = [layer for layer in largest if self._estimates[layer] >= _WORTH_CONFIRMING * total]
        blind = [layer for layer in worst_first if self.energy(layer) is None]

        def run(layers: Sequence[int]) -> bool:
            pending = list(dict.fromkeys(self._unconfirmed(layers)))[: MOST_EXACT_RUNS - len(self.exact)]
            self.exact.update(run_exactly(pending) if pending else {})
            return bool(pending)

        run([*top, *nonlinear, *blind])
        # What bends one layer's error bends that of the layers just before it, which passes the same way.
        missed = [layer for layer in top if self.exact[layer] > _MISSED * self._estimates[layer]]
        run([each for layer in missed for each in self._unconfirmed(range(layer))[-1:]])
        # Some of the error may take a path that has no gradient, beside one that has.
        while not real_noise <= _UNEXPLAINED * self._total():
            if not run(self._unconfirmed(worst_first)[:_SEARCH_STEP]):
                break

    def _unconfirmed(self, layers: Sequence[int]) -> list[int]:
        return [layer for layer in layers if layer in self._noisy and layer not in self.exact]

    def _total(self) -> float:
        return sum(self.energy(layer) or 0.0 for layer in self._noisy)

    def shares(self, layers: int) -> list[float | None]:
        energies = [self.energy(layer) for layer in range(layers)]
        if any(energy is not None and not math.isfinite(energy) for energy in energies):
            energies = [None if energy is None else float(not math.isfinite(energy)) for energy in energies]
        total = sum(filter(None, energies))
        return [None if energy is None else energy / total if total else 0.0 for energy in energies]
