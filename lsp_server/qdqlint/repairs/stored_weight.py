"""Reads and writes the integer tensors of torchao."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qdqlint.repairs.grid import Grid


def is_quantized_tensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def channels_last_matrix(weight: Tensor) -> Tensor:
    """torchao groups a convolution's weights by input channel, so that channel counts fastest."""
    return weight.detach().movedim(1, -1).flatten(1).float()


@dataclass
class StoredWeight:
    """`holder` has the attributes `scale`, `zero_point` and the one that `integers_name` names."""

    holder: Any
    integers_name: str
    blocks: tuple[int, ...]
    """The number of scales along each dimension."""
    quant_min: int
    quant_max: int
    quantizes_input: bool
    has_static_input: bool

    @staticmethod
    def of(weight: Any) -> StoredWeight | None:
        """None for a packed or a float format."""
        inner = getattr(weight, "original_weight_tensor", weight)
        holder = getattr(inner, "tensor_impl", inner)
        name = {
            "IntxUnpackedToInt8Tensor": "qdata",
            "Int8Tensor": "qdata",
            "PlainAQTTensorImpl": "int_data",
        }.get(type(holder).__name__)
        if name is None or getattr(holder, name).dtype != torch.int8:
            return None
        blocks = tuple(size // block for size, block in zip(inner.shape, inner.block_size, strict=True))
        if (blocks[0] != len(inner) and max(blocks) > 1) or getattr(inner, "act_pre_scale", None) is not None:
            return None
        bits = int(str(getattr(inner, "target_dtype", torch.int8)).removeprefix("torch.int"))
        limit = 2 ** (bits - 1 - bool(getattr(inner, "reduce_range", False)))
        low, high = getattr(inner, "quant_min", None), getattr(inner, "quant_max", None)
        of_input = "activation_quantization", "act_quant_kwargs", "input_quant_func"
        return StoredWeight(
            holder,
            name,
            blocks,
            -limit if low is None else low,
            limit - 1 if high is None else high,
            quantizes_input=any(getattr(weight, each, None) is not None for each in of_input),
            has_static_input=getattr(weight, "act_quant_scale", None) is not None,
        )

    def grid(self) -> Grid:
        stored, rows = self.holder, len(getattr(self.holder, self.integers_name))
        zeros = torch.zeros_like(stored.scale) if stored.zero_point is None else stored.zero_point
        scale, zero_point = (
            channels_last_matrix(each.reshape(self.blocks)).expand(rows, -1) for each in (stored.scale, zeros)
        )
        return Grid(
            scale,
            zero_point,
            self.quant_min,
            self.quant_max,
            is_per_tensor=self.blocks[0] < rows,
            is_symmetric=not zero_point.any(),
            scale_dtype=stored.scale.dtype,
        )

    def write(self, weight: Tensor, grid: Grid) -> None:
        """Keeps the values on the grid that are nearest to the matrix."""
        self._replace(
            self.integers_name, grid.integers(weight), getattr(self.holder, self.integers_name).shape
        )
        self._replace("scale", grid.scale, self.blocks)
        if self.holder.zero_point is not None:
            self._replace("zero_point", grid.zero_point, self.blocks)

    def _replace(self, name: str, matrix: Tensor, shape: tuple[int, ...]) -> None:
        old = getattr(self.holder, name)
        new = matrix[: shape[0]].reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        setattr(self.holder, name, torch.empty_like(old).copy_(new.reshape(old.shape)))
