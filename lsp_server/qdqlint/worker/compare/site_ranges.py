"""The ranges of quantized tensors. The page draws them, and rules tell from them why a layer is hurt."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qdqlint.report import Evidence
from qdqlint.report.distribution import BINS, Distribution
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.masks import finding_masks, rules_out_masks
from qdqlint.worker.compare.model_pair import Site
from qdqlint.worker.compare.statistics import energy_parts, in_memory_order, sampled, total
from qdqlint.worker.compare.transfers import Computation

_SAMPLE = 2048


class Extremes:
    """The least and the greatest value of each channel, over all batches."""

    def __init__(self) -> None:
        self._bounds: tuple[Tensor, Tensor] | None = None
        self._has_channels = True

    def add(self, lows: Tensor, highs: Tensor) -> None:
        least, greatest = self._bounds or (lows, highs)
        if lows.dim() and least.shape == lows.shape:
            self._bounds = least.minimum(lows), greatest.maximum(highs)
        else:  # An axis whose length changes, such as that of attention scores, holds no channels.
            self._has_channels = False

    def merge(self, other: Extremes) -> None:
        self._has_channels &= other._has_channels
        if other._bounds:
            self.add(*other._bounds)

    def distribution(self, sample: Tensor, low: float, high: float) -> Distribution | None:
        """The histogram of `sample` between `low` and `high`, with these ranges."""
        if not (math.isfinite(low) and math.isfinite(high) and bool(sample.isfinite().all())):
            return None
        positions = (in_float64(sample) - low) / (high - low or 1.0)
        counts = (positions * BINS).long().clamp(0, BINS - 1).bincount(minlength=BINS)
        # The extremes are known although the sample may have missed them, and they set the range.
        ends = [0, -1] if high > low else [0]
        counts[ends] = counts[ends].clamp(min=1)
        if not (self._bounds and self._has_channels and all(each.isfinite().all() for each in self._bounds)):
            return Distribution.of(counts.tolist())
        lows, highs = (each.tolist() for each in self._bounds)
        size = math.ceil(len(lows) / BINS)
        groups = [slice(first, first + size) for first in range(0, len(lows), size)]
        return Distribution.of(
            counts.tolist(), [(min(lows[each]), max(highs[each])) for each in groups], size
        )


class SiteRanges:
    """The range, channel sizes and clipping of the float values at one site, over all batches."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._low, self._high = math.inf, -math.inf
        self._count = self._clipped = 0
        self._clipping = 0.0
        self.mask: float | None = None
        """The least masked value, if any position was masked."""
        self._channels: Tensor | None = None
        self._slices: Tensor | None = None
        self._extremes = Extremes()
        self._samples: list[Tensor] = []
        self.noise = 0.0

    def adding_weight(self, value: Tensor) -> Computation[None]:
        """Works in the weight's own dtype, since a float copy of a large one may not fit in memory."""
        lows, highs, sample = (each.float() for each in (yield *self._bounds(value), _sample(value)))
        self._channels = _summed(self._channels, torch.maximum(-lows, highs))
        yield from self._adding(value, lows, highs, sample)

    def adding(self, value: Tensor, error: Tensor) -> Computation[None]:
        value = value.float()
        lows, highs, sample, sizes, slices, noise = yield self._summary(value, error)
        is_plain = rules_out_masks(lows.min().item(), highs.max().item())
        if not is_plain and (masked := (yield from finding_masks(value))) is not None:
            least = value.where(masked, math.inf).min()
            value, error = value.masked_fill(masked, 0), error.masked_fill(masked, 0)
            lows, highs, sample, sizes, slices, noise, mask = yield *self._summary(value, error), least
            self._add_mask(mask.item())
        self.noise += total(noise)
        self._channels, self._slices = _summed(self._channels, sizes), _summed(self._slices, slices)
        yield from self._adding(value, lows, highs, sample)

    def _summary(self, value: Tensor, error: Tensor) -> tuple[Tensor, ...]:
        # Roots keep a few outliers from making their channel look large throughout.
        roots, dims = value.abs().sqrt_(), self._across_channels(value)
        # Nothing tells whether a tensor of three dimensions has its channels second or last.
        slices = roots.sum((0, 2)) if dims == [0, 1] else roots.new_zeros(())
        return *self._bounds(value), _sample(value), roots.sum(dims), slices, energy_parts(error)

    def _bounds(self, value: Tensor) -> tuple[Tensor, Tensor]:
        dims = self._across_channels(value)
        return value.amin(dims), value.amax(dims)

    def _across_channels(self, value: Tensor) -> list[int]:
        """The dimensions to reduce. None at all, for a vector, reduces them all."""
        channel_dim = self._site.channel_dim % max(1, value.dim())
        return [dim for dim in range(value.dim()) if dim != channel_dim]

    def _adding(self, value: Tensor, lows: Tensor, highs: Tensor, sample: Tensor) -> Computation[None]:
        low, high = lows.min().item(), highs.max().item()
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._count += value.numel()
        self._extremes.add(lows, highs)
        self._add_samples([sample])
        bounds, step = self._site.qparams.real_range, self._site.qparams.scale or 0.0
        if bounds and (low < bounds[0] - step / 2 or high > bounds[1] + step / 2):
            excess = value.float().clamp(bounds[0] - step / 2, bounds[1] + step / 2).sub_(value)
            clipped, clipping = yield excess.count_nonzero(), energy_parts(excess)
            self._clipped += int(clipped)
            self._clipping += total(clipping)

    def _add_mask(self, mask: float | None) -> None:
        self.mask = min((each for each in (self.mask, mask) if each is not None), default=None)

    def _add_samples(self, samples: list[Tensor]) -> None:
        self._samples += samples
        if len(self._samples) > 8:
            self._samples = [torch.cat(self._samples)[::3].clone()]

    def merge(self, other: SiteRanges) -> None:
        self._low, self._high = min(self._low, other._low), max(self._high, other._high)
        self._count += other._count
        self._clipped += other._clipped
        self._clipping += other._clipping
        self._add_mask(other.mask)
        self.noise += other.noise
        self._extremes.merge(other._extremes)
        self._add_samples(other._samples)
        self._channels = _summed(self._channels, other._channels)
        self._slices = _summed(self._slices, other._slices)

    def evidence(self) -> Evidence:
        sample = torch.cat(self._samples)
        magnitudes = sample.abs()
        magnitudes = magnitudes[magnitudes > 0]
        sizes = sample.new_ones(1) if self._channels is None else self._channels
        sizes = sizes if self._site.role == "weight" else sizes.square()
        slices = sample.new_ones(1) if self._slices is None else self._slices.square()
        return Evidence(
            self._site.role,
            self._site.qparams,
            low=self._low,
            high=self._high,
            bulk=magnitudes.quantile(0.99, interpolation="lower").item() if len(magnitudes) else 0.0,
            channel_ratio=_largest_over_median(sizes),
            largest_channel=int(sizes.argmax()),
            channels=len(sizes),
            clipped=self._clipped / self._count,
            clipping_share=min(1.0, self._clipping / self.noise) if self.noise > 0 else 0.0,
            mask=self.mask,
            shared_with=self._site.shared_with,
            distribution=self._extremes.distribution(sample, self._low, self._high),
            slice_ratio=_largest_over_median(slices),
            largest_slice=int(slices.argmax()),
        )


def _summed(sums: Tensor | None, sizes: Tensor | None) -> Tensor | None:
    """Sizes of another length are left out, since an axis whose length changes holds no channels."""
    if sizes is None or not sizes.dim():
        return sums
    return sizes if sums is None else sums + sizes if sums.shape == sizes.shape else sums


def _largest_over_median(sizes: Tensor) -> float:
    median = sizes[sizes > 0].median().item()
    return sizes.max().item() / median if median > 0 else 1.0


def _sample(value: Tensor) -> Tensor:
    return sampled(in_memory_order(value, value), max(1, value.numel() // _SAMPLE)).clone()
