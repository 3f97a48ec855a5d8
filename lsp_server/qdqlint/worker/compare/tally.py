"""All that a comparison has summed up. It holds no model, so it can be sent to another rank and merged."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from qdqlint.report import Layer
from qdqlint.report.layer import Role
from qdqlint.worker.compare.evidence import Ranges
from qdqlint.worker.compare.fingerprint import FingerprintSums
from qdqlint.worker.compare.impact import Impact
from qdqlint.worker.compare.layer_sums import LayerSums
from qdqlint.worker.compare.model_pair import Site, Weight
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.readings import Readings
from qdqlint.worker.compare.statistics import ErrorSums


class Tally:
    def __init__(self, layers: Sequence[Layer], planned: int) -> None:
        self.batches = 0
        self.outputs = OutputSums()
        self.fingerprint = FingerprintSums()
        self.layers = list(map(LayerSums, layers))
        self.ranges: dict[Site, Ranges] = {}
        self.impact = Impact(layers, planned)
        self.has_unlike_ranks = False
        """Whether merged tallies are of models with different scales."""

    def add_weights(self, weights: Sequence[Weight]) -> None:
        readings, errors = Readings(), [ErrorSums() for _ in weights]
        for weight, error in zip(weights, errors, strict=True):
            site, value = weight.site, weight.value().detach()
            error.add(value, weight.stored(), may_hold_masks=False, readings=readings)
            readings.take(self._ranges_of(site).adding_weight(value), holds=value.numel())
            self.layers[site.layer].sites[site] = None
            channels = value.shape[site.channel_dim] if value.dim() else 1
            self.layers[site.layer].fan_in = math.prod(value.shape) // channels
        readings.finish()
        for weight, error in zip(weights, errors, strict=True):
            self.layers[weight.site.layer].weight.merge(error)
            self.ranges[weight.site].noise += error.noise

    def add_noise(self, site: Site, value: Tensor, error: Tensor, readings: Readings) -> None:
        sums = self.layers[site.layer]
        sums.sites[site] = None
        if site.role == "weight":
            readings.take(sums.adding_weight_noise(error), holds=error.numel())
        elif site.quantize:
            readings.take(self._ranges_of(site).adding(value.detach(), error), holds=error.numel())

    def _ranges_of(self, site: Site) -> Ranges:
        if site not in self.ranges:
            self.ranges[site] = Ranges(site)
        return self.ranges[site]

    def merge(self, other: Tally) -> None:
        """`other` is of the same layers, on other batches, and is used up."""
        own = self._named_sites()
        twins = {site: own.get(name, site) for name, site in other._named_sites().items()}
        self.has_unlike_ranks |= any(site.qparams != twin.qparams for site, twin in twins.items())
        self.batches += other.batches
        self.outputs.merge(other.outputs)
        self.fingerprint.merge(other.fingerprint)
        self.impact.merge(other.impact, twins.__getitem__)
        for sums, others in zip(self.layers, other.layers, strict=True):
            sums.merge(others, twins.__getitem__)
        for site, ranges in other.ranges.items():
            if (kept := self.ranges.setdefault(twins[site], ranges)) is not ranges:
                kept.merge(ranges)

    def _named_sites(self) -> dict[tuple[int, Role, int], Site]:
        """By a name that is the same in another process."""
        sites = (site for sums in self.layers for site in (*sums.sites, sums.output_site) if site)
        named, counts = {}, Counter[tuple[int, str]]()
        for site in dict.fromkeys(sites):
            named[site.layer, site.role, counts[site.layer, site.role]] = site
            counts[site.layer, site.role] += 1
        return named
