"""How much of the output error each layer makes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from qdqlint.report import Layer
from qdqlint.worker.compare.model_pair import Site
from qdqlint.worker.compare.probes import GradientListener, Probes
from qdqlint.worker.compare.statistics import energy_parts, total
from qdqlint.worker.compare.trace import Noise
from qdqlint.worker.compare.transfers import Computation, TransferQueue

_SPOT_CHECKS = 8
"""Of more batches than this, only these are run exactly, and correct the estimate for the others."""

ExactRun = tuple[int, int]
"""A pass with one layer alone quantized, named by that layer's index and the seed of the batch."""


class Impact:
    """The loss that each layer and site causes at the output: squared error, or KL divergence.

    It is estimated from probes, and exact where that was run.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._is_convolution = [layer.op.startswith("conv") for layer in layers]
        self.probes = 0
        self._seeds: list[int] = []
        self.estimates: dict[ExactRun, float] = defaultdict(float)
        self.results: dict[ExactRun, float] = {}
        self.corrections: dict[int, float] = {}
        """Exact over estimated, for the layers whose spot checks have run."""
        self.noisy: set[int] = set()
        """The layers that round anything."""
        self.by_site: dict[Site, float] = defaultdict(float)
        self.failure: str | None = None
        """Why there are no gradients."""

    def add(
        self,
        noises: list[Noise],
        probes: Probes | None,
        seed: int,
        keeps_graph: bool = False,
        listener: GradientListener | None = None,
    ) -> None:
        """`keeps_graph` leaves the pass to the probes of another loss."""
        self._seeds.append(seed)
        transfers = TransferQueue()
        transfers.start(self._finding_noisy(noises))
        if probes and not self.failure:
            self.probes = max(self.probes, probes.count)
            try:
                edges = [*(noise.edge for noise in noises), *(listener.edges if listener else ())]
                for gradients in probes.gradients(edges, keeps_graph):
                    if listener:
                        listener.receive(gradients[len(noises) :])
                    transfers.start(self._adding_probe(probes, noises, gradients[: len(noises)]))
                    transfers.finish()
                    del gradients  # Or two sets of them would be alive during the next backward pass.
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.fail(str(error).partition("\n")[0])
        transfers.finish()

    def fail(self, reason: str) -> None:
        # Estimates that lack some batches cannot stand beside exact runs over all of them.
        self.estimates.clear()
        self.failure = reason

    def _finding_noisy(self, noises: Sequence[Noise]) -> Computation[None]:
        unknown = [noise for noise in noises if noise.site.layer not in self.noisy]
        energies = yield [energy_parts(noise.error) for noise in unknown]
        self.noisy.update(
            noise.site.layer for noise, parts in zip(unknown, energies, strict=True) if total(parts)
        )

    def _adding_probe(
        self, probes: Probes, noises: Sequence[Noise], gradients: Sequence[Tensor | None]
    ) -> Computation[None]:
        def project(index: int, clean: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Tensor:
            noise, gradient = reached[index]
            return probes.project(clean(gradient), clean(noise.error), self._channel_dim(noise.site))

        reached = [
            (noise, found) for noise, found in zip(noises, gradients, strict=True) if found is not None
        ]
        projections = list((yield list(map(project, range(len(reached))))))
        # An infinite error at a masked position meets a zero gradient.
        non_finite = [index for index, found in enumerate(projections) if not found.isfinite().all()]
        cleaned = yield [project(index, lambda tensor: tensor.nan_to_num(0, 0, 0)) for index in non_finite]
        for index, projection in zip(non_finite, cleaned, strict=True):
            projections[index] = projection

        by_layer: dict[int, list[Tensor]] = defaultdict(list)
        for (noise, _), projection in zip(reached, projections, strict=True):
            self.by_site[noise.site] += probes.energy([projection])
            by_layer[noise.site.layer].append(projection)
        for layer, together in by_layer.items():
            self.estimates[layer, self._seeds[-1]] += probes.energy(together)

    def _channel_dim(self, site: Site) -> int:
        if site.role != "weight":
            return site.channel_dim
        # A weight's error is taken at its layer's output.
        return 1 if self._is_convolution[site.layer] else -1

    def merge(self, other: Impact, own_sites: Mapping[Site, Site]) -> None:
        """Before any exact run."""
        self._seeds += other._seeds
        self.probes = max(self.probes, other.probes)
        self.noisy |= other.noisy
        self.estimates.update(other.estimates)
        for site, output_error in other.by_site.items():
            self.by_site[own_sites[site]] += output_error
        if reason := self.failure or other.failure:
            self.fail(reason)

    def energy(self, layer: int, seeds: Collection[int] | None = None) -> float | None:
        """None for a layer that makes noise which neither a gradient nor an exact run has followed."""
        factor = self.corrections.get(layer, 1.0)
        runs = self.runs_of(layer) if seeds is None else [(layer, seed) for seed in seeds]
        energy = sum(self.results.get(each, factor * self.estimates[each]) for each in runs)
        is_unmeasured = layer in self.noisy and not self.is_exact(layer) and not 0 < energy < math.inf
        return None if is_unmeasured else energy

    def is_exact(self, layer: int) -> bool:
        return bool(self._seeds) and all(run in self.results for run in self.runs_of(layer))

    def runs_of(self, layer: int) -> list[ExactRun]:
        return [(layer, seed) for seed in self._seeds]

    def estimate(self, layer: int) -> float:
        return sum(self.estimates[run] for run in self.runs_of(layer))

    def ranked(self) -> list[int]:
        """The layers that round anything, the largest estimate first."""
        return sorted(sorted(self.noisy), key=self.estimate, reverse=True)

    def add_results(self, results: Mapping[ExactRun, float]) -> None:
        self.results.update(results)
        for layer in sorted({layer for layer, _ in results}):
            spot_checks = self.spot_checks(layer)
            if all(run in self.results for run in spot_checks):
                exact = sum(self.results[run] for run in spot_checks)
                estimate = sum(self.estimates[run] for run in spot_checks)
                self.corrections[layer] = exact / estimate if estimate else math.inf

    def spot_checks(self, layer: int) -> list[ExactRun]:
        """The exact runs that it takes to correct the layer's estimate."""
        return [(layer, seed) for seed in sorted(self._seeds)[:_SPOT_CHECKS]]

    def total_energy(self) -> float:
        return sum(self.energy(layer) or 0.0 for layer in self.noisy)

    def shares(self, layers: int) -> list[float | None]:
        energies = [self.energy(layer) for layer in range(layers)]
        if any(energy is not None and not math.isfinite(energy) for energy in energies):
            energies = [None if energy is None else float(not math.isfinite(energy)) for energy in energies]
        whole = sum(filter(None, energies))
        return [None if energy is None else energy / whole if whole else 0.0 for energy in energies]
