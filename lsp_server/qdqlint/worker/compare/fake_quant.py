"""The arithmetic of quantization."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qdqlint.report import QParams

_EPS = 2**-12
_SCALES_PER_GROUP = 256
"""Under double quantization, so many 8-bit scales share one in float."""


def fake_quantize(x: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    """Quantizes and dequantizes, to the bit as torch's reference ops do."""
    steps = (x.float() * (1.0 / scale)).round_().clamp_(quant_min - zero_point, quant_max - zero_point)
    return steps.mul_(scale).to(x.dtype)  # type: ignore[no-any-return]


def stored_bytes(weight: Tensor, qparams: QParams | None, channel_dim: int) -> int:
    """The size of a weight with its scales and zero points, packed to the bits that its range needs."""
    if qparams is None:
        return _held_bytes(weight)
    if qparams.group_size:
        scales = weight.numel() // qparams.group_size
    else:
        scales = weight.shape[channel_dim] if qparams.granularity != "per-tensor" else 1
    zero_points = scales if qparams.symmetric is False and qparams.granularity != "per-tensor" else 0
    scale_bytes = scales + 4 * -(-scales // _SCALES_PER_GROUP) if qparams.double_quantized else 4 * scales
    return -(-(weight.numel() + zero_points) * qparams.bits // 8) + scale_bytes


def _held_bytes(tensor: Tensor) -> int:
    """A weight that was quantized before it was loaded, or a sparse one, holds less than its shape says."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        return tensor.numel() * tensor.element_size()
    return sum(map(_held_bytes, parts))


def by_own_range(x: Tensor, qparams: QParams) -> Tensor:
    """Min-max quantization of `x` as a whole, by rows, or by groups along its last dimension."""
    if qparams.quant_min is None or qparams.quant_max is None:
        return x.to(getattr(torch, qparams.dtype)).to(x.dtype)
    width = qparams.group_size or (x.numel() if qparams.granularity == "per-tensor" else x.shape[-1])
    rows = x.reshape(-1, width).float()
    low, high = rows.amin(1, keepdim=True).clamp(max=0), rows.amax(1, keepdim=True).clamp(min=0)
    steps = qparams.quant_max - qparams.quant_min
    if qparams.symmetric:
        scale = (torch.maximum(-low, high) / (steps / 2)).clamp(min=torch.finfo(torch.float32).eps)
        zero_point = torch.full_like(scale, (qparams.quant_max + qparams.quant_min + 1) // 2)
    else:
        scale = ((high - low) / steps).clamp(min=_EPS)
        zero_point = (qparams.quant_min - (low / scale).round()).clamp(qparams.quant_min, qparams.quant_max)
    rounded = fake_quantize(rows, scale, zero_point, qparams.quant_min, qparams.quant_max)
    return rounded.view(x.shape).to(x.dtype)
