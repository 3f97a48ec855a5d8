"""The running figures of one layer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from qdqlint.report import Evidence, Layer
from qdqlint.worker.compare.masks import finding_masks, rules_out_masks
from qdqlint.worker.compare.model_pair import Call, Site
from qdqlint.worker.compare.site_ranges import SiteRanges
from qdqlint.worker.compare.statistics import ErrorSums, energy_parts, total
from qdqlint.worker.compare.transfers import Computation, TransferQueue


class LayerSums:
    """One layer's local, propagated and weight error, summed over the batches so far."""

    def __init__(self, layer: Layer) -> None:
        self.may_hold_masks = not layer.weight_bytes
        self.local = ErrorSums()
        self.propagated = ErrorSums()
        self.weight = ErrorSums()
        self.weight_noise = 0.0
        """The error that the quantized weight alone leaves at the layer's output."""
        self.outputs = 0
        self.fan_in = self.weight_count = 0
        self.input_peaks: list[float] = []
        self.sites: dict[Site, None] = {}
        """Those that it reads or is charged with, in order."""
        self.output_site: Site | None = None

    def add_sites(self, call: Call) -> None:
        self.sites.update(dict.fromkeys(filter(None, call.input_sites)))
        self.output_site = call.output_site

    def add(self, call: Call, transfers: TransferQueue) -> None:
        if call.alone:
            self.local.add(call.output, call.alone(), self.may_hold_masks, transfers)
        if len(call.inputs) > 1:
            transfers.start(self._adding_peaks(call.inputs), holds=sum(each.numel() for each in call.inputs))

    def _adding_peaks(self, inputs: Sequence[Tensor]) -> Computation[None]:
        peaks = []
        for value in inputs:
            peaks.append((yield from _finding_peak(value)) if value.numel() else 0.0)
        self._add_peaks(peaks)

    def _add_peaks(self, peaks: list[float]) -> None:
        self.input_peaks = list(map(max, peaks or self.input_peaks, self.input_peaks or peaks))

    def adding_weight_noise(self, error: Tensor) -> Computation[None]:
        (parts,) = yield (energy_parts(error),)
        self.weight_noise += total(parts)

    def merge(self, other: LayerSums, own_sites: Mapping[Site, Site]) -> None:
        self.local.merge(other.local)
        self.propagated.merge(other.propagated)
        self.weight.merge(other.weight)
        self.weight_noise += other.weight_noise
        self.outputs += other.outputs
        self.fan_in = other.fan_in
        self._add_peaks(other.input_peaks)
        self.sites.update(dict.fromkeys(own_sites[site] for site in other.sites))
        self.output_site = self.output_site or (other.output_site and own_sites[other.output_site])

    def evidence(
        self,
        index: int,
        layers: Sequence[Layer],
        ranges: Mapping[Site, SiteRanges],
        impact: Mapping[Site, float],
    ) -> tuple[Evidence, ...]:
        """One for each of its sites. `impact` is the squared output error that each site causes."""
        sites = [site for site in self.sites if site in ranges]
        charged = sum(impact.get(site, 0.0) for site in sites if site.layer == index)
        # Errors add up in energy, so what the weight and the output do not explain came in with the inputs.
        at_output = ranges[self.output_site].noise if self.output_site in ranges and self.output_site else 0.0
        from_inputs = max(0.0, self.local.noise - self.weight_noise - at_output)
        inputs = [site for site in sites if site.role == "input" or site.layer != index]
        input_noise = sum(ranges[site].noise for site in inputs)

        found = []
        for site in sites:
            if site in inputs:
                local = from_inputs * _share(ranges[site].noise, input_noise)
            else:
                local = self.weight_noise if site.role == "weight" else at_output * (site is self.output_site)
            is_from_another = site.layer != index and site.role == "output"
            found.append(
                dataclasses.replace(
                    ranges[site].evidence(),
                    role="input" if site in inputs else site.role,
                    local_share=_share(local, from_inputs + self.weight_noise + at_output),
                    impact_share=_share(impact.get(site, 0.0), charged) if site.layer == index else 0.0,
                    producer=layers[site.layer].fqn if is_from_another else None,
                )
            )
        return tuple(found)


def _share(part: float, whole: float) -> float:
    if not math.isfinite(whole):
        return float(not math.isfinite(part))
    return part / whole if whole > 0 else 0.0


def _finding_peak(value: Tensor) -> Computation[float]:
    low, high = (bound.item() for bound in (yield value.aminmax()))
    if not rules_out_masks(low, high) and (masked := (yield from finding_masks(value))) is not None:
        low, high = (bound.item() for bound in (yield value.masked_fill(masked, 0).aminmax()))
    return float(max(-low, high))
