"""A module for the ops that eager mode quantizes through method calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class FunctionalModule(nn.Module):
    """Stands in for a `FloatFunctional` or a `QFunctional`, whose methods no hook can see."""

    def __init__(self, real: nn.Module) -> None:
        super().__init__()
        self.real = real

    def forward(self, *operands: Any, method: str, **options: Any) -> Any:
        return getattr(self.real, method)(*([list(operands)] if method == "cat" else operands), **options)

    def cat(self, x: Sequence[Tensor], dim: int = 0) -> Any:
        return self(*x, method="cat", dim=dim)

    def __getattr__(self, name: str) -> Any:
        if name in ("add", "add_relu", "add_scalar", "mul", "mul_scalar", "matmul"):
            return lambda x, y: self(x, y, method=name)
        if name in ("scale", "zero_point"):
            return getattr(self.real, name)
        return super().__getattr__(name)
