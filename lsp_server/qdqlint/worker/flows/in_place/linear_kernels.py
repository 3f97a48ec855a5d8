"""Other kernels for the linear layers of qdqlint's own passes, on CPUs where torch picks a slow one.

Without instructions for 16-bit floats, torch multiplies a gradient by a weight a hundred times slower than
in float32. With them, bfloat16 takes half the time of float32, and its error is far below that of random
probes. In float32 torch calls MKL, which takes up to twice as long as oneDNN on AMD's CPUs with AVX-512.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qdqlint.worker.flows.in_place.spill import SpilledTensor, loaded

_BLOCK_VALUES = 1 << 20
_LARGE_WEIGHTS = 50_000_000
_PLAIN = (Tensor, nn.Parameter, SpilledTensor)


def is_half_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.bfloat16, torch.float16)


def gains_from_onednn(model: nn.Module) -> bool:
    # Any function mode takes attention off its fast path, which gives padded positions other values.
    if not _is_mkl_slow() or any(isinstance(each, nn.MultiheadAttention) for each in model.modules()):
        return False
    return sum(each.numel() for each in model.parameters() if _is_float32_on_cpu(each)) >= _LARGE_WEIGHTS


@cache
def _is_mkl_slow() -> bool:
    cpu: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_bf16"))


class QuickLinears(TorchFunctionMode):
    """While active, gives linear layers a quicker backward pass. Their weights then get no gradient.

    The arguments are for float32 layers. `onednn_forward` sums their products in another order.
    """

    def __init__(self, bfloat16_backward: bool = False, onednn_forward: bool = False) -> None:
        super().__init__()
        self._bfloat16_backward = bfloat16_backward
        self._onednn_forward = onednn_forward

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # torchao's int8 weights take this way.
        if function is torch.mm and self._onednn_forward and not (kwargs or torch.is_grad_enabled()):
            return _onednn_linear(args[0], args[1].T) if _is_linear(*args) else function(*args)
        if function is not nn.functional.linear or kwargs:
            return function(*args, **(kwargs or {}))
        if all(each in _PLAIN for each in types):
            return self._linear(*args)
        # A quantized weight's own handler then runs with this mode on, and may call for a plain layer.
        return NotImplemented if self._onednn_forward else function(*args)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        tensors = (weight,) if bias is None else (weight, bias)
        is_constant = all(isinstance(each, nn.Parameter) or not each.requires_grad for each in tensors)
        if weight.dim() != 2 or not is_constant:
            return nn.functional.linear(x, weight, bias)
        fits_onednn = _fits_onednn(x, weight, bias)
        forward: Any = _onednn_linear if fits_onednn and self._onednn_forward else nn.functional.linear
        if not torch.is_grad_enabled():
            return forward(x, weight, bias)
        if x.requires_grad and is_half_on_cpu(weight):
            return _Linear.apply(x, weight, bias, forward, torch.float32)
        if fits_onednn and self._bfloat16_backward:
            return _Linear.apply(x, weight, bias, forward, torch.bfloat16)
        return nn.functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """`linear` computes the output, and the backward pass multiplies in `dtype`."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Any, linear: Any, dtype: Any) -> Tensor:
        context.save_for_backward(weight)
        context.dtype = dtype
        output: Tensor = linear(x, weight, bias)
        return output.detach()  # A view could not be changed in place.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _product_in(context.dtype, *gradients, *context.saved_tensors), None, None, None, None


def _is_float32_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def _fits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not all(type(y) in _PLAIN and _is_float32_on_cpu(y) and y.layout == torch.strided for y in tensors):
        return False
    if x.is_nested or x.dim() < 2 or torch.is_autocast_enabled("cpu"):
        return False
    # For other strides, such as those of a padded weight, oneDNN has only a kernel that takes minutes.
    if not all(each.is_contiguous() for each in tensors[1:]):
        return False
    return bool(x.numel() and weight.numel()) and (bias is None or bias.shape == weight.shape[:1])


def _is_linear(x: Tensor, other: Tensor) -> bool:
    """Whether this product of matrices is that of a linear layer."""
    return x.dim() == other.dim() == 2 and _fits_onednn(x, other.T, None)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return output


def _product_in(dtype: torch.dtype, gradient: Tensor, weight: Tensor) -> Tensor:
    """The weight is converted a block of rows at a time. Autograd rounds the result to the input's dtype."""
    flat, rows = gradient.reshape(-1, len(weight)), max(1, _BLOCK_VALUES // weight.shape[1])
    total = flat.new_zeros(len(flat), weight.shape[1], dtype=torch.float32)
    for start in range(0, len(weight), rows):
        block = loaded(weight[start : start + rows] if len(weight) > rows else weight)
        total += flat[:, start : start + rows].to(dtype) @ block.to(dtype)
    return total.view(*gradient.shape[:-1], weight.shape[1])
