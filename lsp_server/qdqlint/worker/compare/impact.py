"""How much of the output error each layer makes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from qdqlint.worker.compare.probes import Probes
from qdqlint.worker.compare.subject import Site
from qdqlint.worker.compare.trace import Noise

_TOP = 3
_WORTH_CONFIRMING = 0.1
_MOST_EXACT_RUNS = 48
_UNEXPLAINED = 4.0
"""The real error may be this many times the sum of the estimates before we distrust them all."""


class Impact:
    """Squared output error by layer and by site: estimated from probes, and exact where that was run."""

    def __init__(self) -> None:
        self.by_layer: dict[int, float] = defaultdict(float)
        self.by_site: dict[Site, float] = defaultdict(float)
        self.exact: dict[int, float] = {}
        self._noisy: set[int] = set()

    def add(self, noises: Sequence[Noise], probes: Probes) -> None:
        self._noisy.update(noise.site.layer for noise in noises if self._is_new(noise) and noise.error.any())
        for gradients in probes.gradients([noise.edge for noise in noises]):
            # A layer's errors may cancel or reinforce each other, so they add up before they are squared.
            sums: dict[tuple[int, int], Tensor | float] = defaultdict(float)
            for noise, gradient in zip(noises, gradients, strict=True):
                if gradient is None:
                    continue
                projection = probes.project(gradient, noise.error)
                if not projection.isfinite().all():
                    # An infinite error at a masked position meets a zero gradient.
                    projection = probes.project(gradient.nan_to_num(0, 0, 0), noise.error.nan_to_num(0, 0, 0))
                self.by_site[noise.site] += projection.square().sum().item()
                sums[noise.site.layer, len(projection)] += projection
            for (layer, _), total in sums.items():
                assert isinstance(total, Tensor)
                self.by_layer[layer] += total.square().sum().item()

    def _is_new(self, noise: Noise) -> bool:
        return noise.site.layer not in self._noisy

    def energy(self, layer: int) -> float | None:
        """None for a layer that makes noise which neither a gradient nor an exact run has followed."""
        if layer in self.exact:
            return self.exact[layer]
        return None if self._is_blind(layer) else self.by_layer.get(layer, 0.0)

    def _is_blind(self, layer: int) -> bool:
        return layer in self._noisy and not 0 < self.by_layer.get(layer, 0.0) < math.inf

    def to_confirm(
        self, nonlinear: Sequence[int], worst_first: Sequence[int], real_noise: float
    ) -> list[int]:
        """The layers that deserve an exact run. `nonlinear` ones have errors too large for a gradient."""
        ranked = sorted(self._noisy, key=lambda layer: -self.by_layer.get(layer, 0.0))
        total = sum(self.by_layer.values())
        top = [layer for layer in ranked[:_TOP] if self.by_layer.get(layer, 0.0) >= _WORTH_CONFIRMING * total]
        doubtful = [layer for layer in worst_first if self._is_blind(layer)]
        suspects = [layer for layer in nonlinear if layer in self._noisy]
        if not suspects and not real_noise <= _UNEXPLAINED * total:
            # Some of the error takes a path that has no gradient.
            doubtful += [layer for layer in worst_first if layer in self._noisy]
        return list(dict.fromkeys(top + suspects + doubtful))[:_MOST_EXACT_RUNS]

    def shares(self, layers: int) -> list[float | None]:
        energies = [self.energy(layer) for layer in range(layers)]
        if any(energy is not None and not math.isfinite(energy) for energy in energies):
            energies = [None if energy is None else float(not math.isfinite(energy)) for energy in energies]
        total = sum(filter(None, energies))
        return [None if energy is None else energy / total if total else 0.0 for energy in energies]
