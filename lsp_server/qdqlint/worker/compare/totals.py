"""All the sums of one conversion, and the hook that adds a batch to them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from qdqlint.report import Layer
from qdqlint.report.layer import Role
from qdqlint.report.messages import Measure
from qdqlint.report.sample import Sample
from qdqlint.worker.compare.layer_sums import LayerSums
from qdqlint.worker.compare.model_pair import Call, PassHook, Site, Weight
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.site_ranges import SiteRanges
from qdqlint.worker.compare.statistics import ErrorSums
from qdqlint.worker.compare.tensors import as_float
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.trace import NoiseTrace, error_of
from qdqlint.worker.compare.transfers import TransferQueue


class Totals:
    """The sums of every layer, site and output. It holds no model, so another rank can merge it."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.batches = 0
        self.outputs = OutputSums()
        self.samples: dict[int, list[Sample]] = {}
        """By the seed of their batch."""
        self.layers = list(map(LayerSums, layers))
        self.ranges: dict[Site, SiteRanges] = {}
        self.has_unlike_ranks = False
        """Whether the merged totals are of models with different scales."""

    def describe_weights(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            site, shape = weight.site, weight.value().shape
            self.layers[site.layer].sites[site] = None
            self.layers[site.layer].fan_in = math.prod(shape) // (shape[site.channel_dim] if shape else 1)

    @torch.no_grad()
    def add_weights(self, weights: Sequence[Weight]) -> None:
        transfers, errors = TransferQueue(), [ErrorSums() for _ in weights]
        for weight, error in zip(weights, errors, strict=True):
            site, value = weight.site, weight.value().detach()
            error.add(value, weight.stored(), may_hold_masks=False, transfers=transfers)
            transfers.start(self.ranges_of(site).adding_weight(value), holds=value.numel())
        transfers.finish()
        for weight, error in zip(weights, errors, strict=True):
            self.layers[weight.site.layer].weight.merge(error)
            self.layers[weight.site.layer].weight_count += error.count
            self.ranges[weight.site].noise += error.noise

    def ranges_of(self, site: Site) -> SiteRanges:
        return self.ranges.get(site) or self.ranges.setdefault(site, SiteRanges(site))

    def merge(self, other: Totals) -> dict[Site, Site]:
        """Uses up `other`, the same layers on other batches. Returns our site for each of its sites."""
        own = self._named_sites()
        own_sites = {site: own.get(name, site) for name, site in other._named_sites().items()}
        self.has_unlike_ranks |= any(theirs.qparams != ours.qparams for theirs, ours in own_sites.items())
        self.batches += other.batches
        self.outputs.merge(other.outputs)
        self.samples |= other.samples
        for sums, others in zip(self.layers, other.layers, strict=True):
            sums.merge(others, own_sites)
        for site, ranges in other.ranges.items():
            if (kept := self.ranges.setdefault(own_sites[site], ranges)) is not ranges:
                kept.merge(ranges)
        return own_sites

    def _named_sites(self) -> dict[tuple[int, Role, int], Site]:
        """By a name that is the same in another process."""
        sites = (site for sums in self.layers for site in (*sums.sites, sums.output_site) if site)
        named, counts = {}, Counter[tuple[int, str]]()
        for site in dict.fromkeys(sites):
            named[site.layer, site.role, counts[site.layer, site.role]] = site
            counts[site.layer, site.role] += 1
        return named


class SummingHook(PassHook):
    """Adds the one float pass over a batch, which all measures share, to the totals.

    It sums up each tensor as it is made, and keeps only what the quantized and the backward pass need. If it
    `defers`, it keeps the tensors instead, until `add_deferred` asks for their layer's figures.
    """

    def __init__(
        self, totals: Totals, measures: Collection[Measure], tokens: Tokens, defers: bool = False
    ) -> None:
        self._real = tokens.real
        self._totals = totals
        self._measures = measures
        self._expected: dict[int, deque[Tensor]] = defaultdict(deque)
        self._defers = defers
        self._deferred: dict[int | Site, list[Callable[[], None]]] = defaultdict(list)
        """By the layer or the site whose sums it adds to."""
        self.trace = NoiseTrace()
        self.transfers = TransferQueue()

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        if not value.numel() or not ("local" in self._measures or "impact" in self._measures):
            return value
        sums, error = self._totals.layers[site.layer], error_of(value, quantized)
        sums.sites[site] = None
        if site.role == "weight":
            self.transfers.start(sums.adding_weight_noise(self._real(error)), error.numel())
        elif site.quantize:
            self._add(site, partial(self._add_ranges, site, value.detach(), error))
        return self.trace.keep(site, value, error) if "impact" in self._measures else value

    @torch.no_grad()
    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        sums = self._totals.layers[layer]
        sums.outputs += output.numel()
        if "local" in self._measures:
            sums.add_sites(call := describe().narrowed(self._real))
            self._add(layer, partial(sums.add, call, self.transfers))
        if "propagated" in self._measures:
            self._expected[layer].append(output.detach())
        return output

    def quantized_call(self, layer: int, output: Tensor) -> None:
        if self._expected[layer] and (value := self._expected[layer].popleft()).shape == output.shape:
            sums = self._totals.layers[layer]
            sums.propagated.add(
                self._real(value), self._real(as_float(output)), sums.may_hold_masks, self.transfers
            )

    @torch.no_grad()
    def add_deferred(self, layers: Collection[int] | None = None) -> None:
        """For these layers and the sites that they touch, or for all that are left."""
        keys: list[int | Site] = list(self._deferred if layers is None else layers)
        keys += [site for layer in layers or () for site in self._totals.layers[layer].sites]
        for key in keys:
            for add in self._deferred.pop(key, ()):
                add()
        self.transfers.finish()

    def _add(self, key: int | Site, add: Callable[[], None]) -> None:
        if self._defers:
            self._deferred[key].append(add)
        else:
            add()

    def _add_ranges(self, site: Site, value: Tensor, error: Tensor) -> None:
        adding = self._totals.ranges_of(site).adding(self._real(value), self._real(error))
        self.transfers.start(adding, error.numel())
