"""The values that a quantized weight can take."""

from __future__ import annotations

from dataclasses import dataclass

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

    def integers(self, weight: Tensor) -> Tensor:
        """The nearest ones for a matrix, as floats."""
        groups = weight.unflatten(1, (self.scale.shape[1], -1))
        steps = (groups / self.scale[..., None]).round_().add_(self.zero_point[..., None])
        return steps.clamp_(self.quant_min, self.quant_max).flatten(1)

    def nearest(self, weight: Tensor) -> Tensor:
        groups = self.integers(weight).unflatten(1, (self.scale.shape[1], -1))
        return groups.sub_(self.zero_point[..., None]).mul_(self.scale[..., None]).flatten(1)
