"""How far one tensor is from another, and how a tensor is quantized."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

EXACT_DB = 140.0

Granularity = Literal["per-tensor", "per-channel", "per-group", "per-token"]


def sqnr_db(signal: float, noise: float) -> float:
    """The ratio of two energies in dB, clamped to ±140. Noise that is not a number drowns any signal."""
    if noise == 0:
        return EXACT_DB
    if signal == 0 or not math.isfinite(noise):
        return -EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 10 * (math.log10(signal) - math.log10(noise))))


def noise_ratio(decibels: float) -> float:
    """Noise energy over signal energy, which unlike dB adds up across independent sources."""
    return math.pow(10, -decibels / 10)


@dataclass(frozen=True, slots=True)
class Error:
    """A quantized tensor against the float one, over all batches. None stands for a non-finite figure."""

    sqnr_db: float
    mse: float | None = None
    normalized_l2: float | None = None
    cosine: float | None = None

    @property
    def is_non_finite(self) -> bool:
        """Whether the quantized tensor holds NaN or inf where the float one does not."""
        return self.mse is None and self.sqnr_db == -EXACT_DB


@dataclass(frozen=True, slots=True)
class QParams:
    """How one tensor is quantized: its dtype, its range, and what shares a scale."""

    dtype: str
    granularity: Granularity = "per-tensor"
    dynamic: bool = False
    symmetric: bool | None = None
    observer: str | None = None
    group_size: int | None = None
    quant_min: int | None = None
    quant_max: int | None = None
    scale: float | None = None
    """The largest, where there are several. None where it is chosen at run time."""
    scale_min: float | None = None
    zero_point: int | None = None
    """None where the zero points differ."""
    double_quantized: bool = False
    """Whether the scales are themselves quantized, to 8 bits."""

    @property
    def bits(self) -> int:
        if self.quant_min is not None and self.quant_max is not None:
            return (self.quant_max - self.quant_min).bit_length()
        if self.dtype == "float32":
            return 32
        return 16 if "16" in self.dtype else 4 if "4" in self.dtype.split("_")[0] else 8

    @property
    def label(self) -> str:
        granularity = f"groups of {self.group_size}" if self.group_size else self.granularity
        words = [self.dtype, "" if granularity == "per-tensor" else granularity, "dynamic" * self.dynamic]
        return " ".join(filter(None, [*words, "double-quantized" * self.double_quantized]))

    @property
    def real_range(self) -> tuple[float, float] | None:
        """The values that can be represented, where one static scale serves the whole tensor."""
        if self.granularity != "per-tensor" or self.scale is None or self.zero_point is None:
            return None
        if self.quant_min is None or self.quant_max is None:
            return None
        low, high = self.quant_min - self.zero_point, self.quant_max - self.zero_point
        return low * self.scale, high * self.scale
