"""The backward pass of 16-bit linear layers on a CPU.

Without instructions for 16-bit floats, torch multiplies a gradient by a weight a hundred times slower than
in float32. So the weight is converted, a block of rows at a time, and the result is rounded back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_BLOCK_VALUES = 1 << 18


def is_half_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.bfloat16, torch.float16)


class QuickBackward(TorchFunctionMode):
    """While active, speeds up the backward pass of such layers. Their weights then get no gradient."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is nn.functional.linear and len(args) > 1 and not kwargs and torch.is_grad_enabled():
            x, weight, *bias = args
            are_constant = all(isinstance(each, nn.Parameter | None) for each in (weight, *bias))
            if x.requires_grad and are_constant and weight.dim() == 2 and is_half_on_cpu(weight):
                return _Linear.apply(x, weight, *bias or [None])
        return function(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return nn.functional.linear(x, weight, bias).clone()  # A view could not be changed in place.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,), (gradient,) = context.saved_tensors, gradients
        flat, rows = gradient.reshape(-1, len(weight)), max(1, _BLOCK_VALUES // weight.shape[1])
        total = flat.new_zeros(len(flat), weight.shape[1], dtype=torch.float32)
        for columns, block in zip(flat.split(rows, 1), weight.split(rows), strict=True):
            total.addmm_(columns.float(), block.float())
        return total.view(*gradient.shape[:-1], weight.shape[1]), None, None
