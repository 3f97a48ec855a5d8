"""The tensors that torchao's int8 configs make by default before 0.18."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qdqlint.report import QParams
from qdqlint.report.figures import Granularity
from qdqlint.worker.flows.observers import with_scales


def is_int8(weight: Any) -> bool:
    if _quantizes_input(weight) and not getattr(weight.input_quant_func, "__name__", "").startswith("_int8_"):
        return False
    affine = _affine(weight)
    is_unpacked = type(getattr(affine, "tensor_impl", None)).__name__ == "PlainAQTTensorImpl"
    return is_unpacked and affine.tensor_impl.int_data.dtype == torch.int8 and affine.quant_min is None


def dequantized(weight: Any) -> Tensor:
    values: Tensor = _affine(weight).dequantize()
    return values


def weight_qparams(weight: Any) -> QParams:
    affine = _affine(weight)
    _, scale, zero_point = affine.tensor_impl.get_plain()
    group_size = affine.block_size[-1] if affine.block_size[-1] < weight.shape[-1] else None
    granularity: Granularity = "per-group" if group_size else "per-channel"
    qparams = QParams(
        "int8", granularity, symmetric=True, group_size=group_size, quant_min=-128, quant_max=127
    )
    return with_scales(qparams, scale, zero_point)


def input_qparams(weight: Any) -> QParams | None:
    if not _quantizes_input(weight):
        return None
    symmetric = "asymm" not in weight.input_quant_func.__name__
    lowest = -127 if symmetric else -128
    return QParams("int8", "per-token", dynamic=True, symmetric=symmetric, quant_min=lowest, quant_max=127)


def quantized_input(weight: Any, x: Tensor) -> Any:
    return weight.input_quant_func(x, **weight.quant_kwargs).dequantize().to(x.dtype)


def _affine(weight: Any) -> Any:
    return weight.original_weight_tensor if _quantizes_input(weight) else weight


def _quantizes_input(weight: Any) -> bool:
    return type(weight).__name__ == "LinearActivationQuantizedTensor"
