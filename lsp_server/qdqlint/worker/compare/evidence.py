"""The ranges of quantized tensors, from which the rules tell why a layer is hurt."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qdqlint.report import Evidence
from qdqlint.worker.compare.distribution import Extremes
from qdqlint.worker.compare.statistics import energy, in_memory_order
from qdqlint.worker.compare.subject import Site
from qdqlint.worker.compare.tensors import masked_positions

_SAMPLE = 2048


class Ranges:
    """Streaming statistics of the float values at one site."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._low, self._high = math.inf, -math.inf
        self._count = self._clipped = 0
        self._clipping = 0.0
        self._mask: float | None = None
        self._channels: Tensor | None = None
        self._extremes = Extremes(site.channel_dim)
        self._samples: list[Tensor] = []
        self.noise = 0.0

    @property
    def is_masked(self) -> bool:
        return self._mask is not None

    def add(self, value: Tensor, error: Tensor) -> None:
        value = value.float()
        masked = masked_positions(value) if self._site.role != "weight" else None
        if masked is not None:
            self._mask = value[masked][0].item()
            value, error = value.masked_fill(masked, 0), error.masked_fill(masked, 0)
        low, high = self._extremes.add(value)
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._count += value.numel()
        self.noise += energy(error)
        self._add_clipping(value, low, high)
        self._add_channels(value)
        self._add_sample(value)

    def _add_clipping(self, value: Tensor, low: float, high: float) -> None:
        bounds, step = self._site.qparams.real_range, self._site.qparams.scale or 0.0
        if bounds and (low < bounds[0] - step / 2 or high > bounds[1] + step / 2):
            excess = value - value.clamp(bounds[0] - step / 2, bounds[1] + step / 2)
            self._clipped += int(excess.count_nonzero())
            self._clipping += energy(excess)

    def _add_channels(self, value: Tensor) -> None:
        if value.dim() < 2:
            return
        channel_dim = self._site.channel_dim % value.dim()
        others = [dim for dim in range(value.dim()) if dim != channel_dim]
        # Roots keep a few outliers from making their channel look large throughout.
        sizes = value.abs().amax(others) if self._site.role == "weight" else value.abs().sqrt_().sum(others)
        if self._channels is None:
            self._channels = sizes
        elif self._channels.shape == sizes.shape:
            self._channels += sizes

    def _add_sample(self, value: Tensor) -> None:
        flat = in_memory_order(value, value)
        stride = max(1, len(flat) // _SAMPLE)
        while math.gcd(stride, len(flat)) > 1:  # A common factor would keep to a few channels.
            stride += 1
        self._samples.append(flat[::stride].clone())
        if len(self._samples) > 8:
            self._samples = [torch.cat(self._samples)[::3].clone()]

    def evidence(self) -> Evidence:
        sample = torch.cat(self._samples)
        magnitudes = sample.abs()
        magnitudes = magnitudes[magnitudes > 0]
        sizes = torch.ones(1) if self._channels is None else self._channels
        sizes = sizes if self._site.role == "weight" else sizes.square()
        median = sizes[sizes > 0].median().item()
        return Evidence(
            self._site.role,
            self._site.qparams,
            low=self._low,
            high=self._high,
            bulk=magnitudes.quantile(0.99, interpolation="lower").item() if len(magnitudes) else 0.0,
            channel_ratio=sizes.max().item() / median if median > 0 else 1.0,
            largest_channel=int(sizes.argmax()),
            channels=len(sizes),
            clipped=self._clipped / self._count,
            clipping_share=min(1.0, self._clipping / self.noise) if self.noise > 0 else 0.0,
            mask=self._mask,
            shared_with=self._site.shared_with,
            distribution=self._extremes.distribution(sample, self._low, self._high),
        )
