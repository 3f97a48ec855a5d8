"""The values that a quantized weight can take."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass
class Grid:
    """A library's own scales and zero points, each shaped [rows, groups of columns].

    Where the library has one scale for the whole tensor, `is_per_tensor` is set and all rows repeat it.
    """

    scale: Tensor
    zero_point: Tensor
    quant_min: int
    quant_max: int
    is_per_tensor: bool = False
    is_symmetric: bool = True
    scale_dtype: torch.dtype = torch.float32
    """The library keeps its scales in this type."""

    def integers(self, weight: Tensor) -> Tensor:
        """The nearest ones for a matrix, as floats."""
        groups = self._grouped(weight)
        steps = (groups / self.scale[..., None]).round_().add_(self.zero_point[..., None])
        return steps.clamp_(self.quant_min, self.quant_max).flatten(1)

    def nearest(self, weight: Tensor) -> Tensor:
        groups = self._grouped(self.integers(weight))
        return groups.sub_(self.zero_point[..., None]).mul_(self.scale[..., None]).flatten(1)

    def with_scale(self, scale: Tensor) -> Grid:
        """A scale that the library cannot keep stays as it was."""
        kept = scale.to(self.scale_dtype).float()
        return replace(self, scale=kept.where((kept > 0) & kept.isfinite(), self.scale))

    def spanning(self, weight: Tensor) -> Grid:
        """A grid of the same kind for another matrix, from its least and greatest values."""
        low, high = self._grouped(weight).aminmax(dim=2)
        if self.is_per_tensor:
            low, high = low.min().expand_as(low), high.max().expand_as(high)
        low, high, steps = low.clamp(max=0), high.clamp(min=0), self.quant_max - self.quant_min
        if self.is_symmetric:
            return self.with_scale(2 * high.maximum(-low) / steps)
        grid = self.with_scale((high - low) / steps)
        return replace(grid, zero_point=self.quant_min - (low / grid.scale).round().clamp(min=-steps))

    def _grouped(self, weight: Tensor) -> Tensor:
        return torch.unflatten(weight, 1, (self.scale.shape[1], -1))
