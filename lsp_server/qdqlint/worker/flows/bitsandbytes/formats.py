"""How a layer is quantized, read from the layer or applied to a float weight by the library's functions."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qdqlint.report import QParams
from qdqlint.worker.compare.tensors import torch_name
from qdqlint.worker.flows.bitsandbytes.modules import is_packed
from qdqlint.worker.flows.in_place.layers import Quantization

INT8 = "int8"
_INT8_MAX = 127
_INT8_RANGE: Any = {"symmetric": True, "quant_min": -_INT8_MAX, "quant_max": _INT8_MAX}


@dataclass(frozen=True)
class Format:
    """All that decides a layer's error."""

    quant_type: str
    double_quantized: bool = False
    block_size: int = 64
    compute_dtype: torch.dtype | None = None
    """Only one that loses something of the model's own."""
    threshold: float | None = None
    """Where inputs are rounded to int8, the magnitude from which their columns stay in float. 0 is none."""

    def described(self, dequantized: Callable[[], Tensor]) -> Quantization:
        if self.quant_type == INT8:
            found = Quantization(QParams(INT8, "per-channel", **_INT8_RANGE), dequantized)
        else:
            blocks: Any = {"group_size": self.block_size, "double_quantized": self.double_quantized}
            found = Quantization(QParams(self.quant_type, "per-group", **blocks), dequantized)
        if self.threshold is not None:
            inputs = QParams(INT8, "per-token", dynamic=True, **_INT8_RANGE)
            return replace(found, input=inputs, quantize_input=partial(_rounded_input, self.threshold))
        if dtype := self.compute_dtype:
            inputs = QParams(torch_name(dtype))
            return replace(found, input=inputs, quantize_input=lambda x: x.to(dtype).to(x.dtype))
        return found

    def applied(self, weight: Tensor) -> Quantization:
        from bitsandbytes import functional

        if self.quant_type == INT8:
            return self.described(lambda: _rounded_rows(weight))
        options = {"blocksize": self.block_size, "compress_statistics": self.double_quantized}
        packed, state = functional.quantize_4bit(weight, quant_type=self.quant_type, **options)
        return self.described(lambda: functional.dequantize_4bit(packed, state))


def format_of(layer: Any, dtype: torch.dtype) -> Format:
    """`dtype` is that of the float layer."""
    if not (state := getattr(layer.weight, "quant_state", None)):
        return Format(INT8, threshold=layer.state.threshold if hasattr(layer, "state") else None)
    compute = getattr(layer, "compute_dtype", None)
    is_lossy = compute not in (None, dtype, torch.float32)
    is_double = state.nested or getattr(state, "original_nested", False)
    return Format(state.quant_type, is_double, state.blocksize, compute if is_lossy else None)


def stored_weight(layer: Any) -> Tensor:
    from bitsandbytes import functional

    values = layer.weight.data
    if not is_packed(layer):
        return _rounded_rows(values)
    if not (state := getattr(layer.weight, "quant_state", None)):
        return _scaled(values, layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB)
    if getattr(state, "packing_format_for_cpu", False):
        # The library's way back leaves the scales transposed, or else rounds them a second time.
        state = copy.copy(state)
        state.original_nested, state.absmax = False, state.absmax.T.flatten().float()
        values, state = functional._convert_weight_packed_for_cpu_inverse(values, state)
    return functional.dequantize_4bit(values, state)  # type: ignore[no-any-return]


def _scaled(integers: Tensor, peaks: Tensor) -> Tensor:
    return integers * (peaks[:, None] / _INT8_MAX)


def _rounded_rows(values: Tensor, threshold: float = 0.0) -> Tensor:
    from bitsandbytes import functional

    # It writes into what it is given.
    integers, peaks, outliers = functional.int8_vectorwise_quant(values.to(torch.half, copy=True), threshold)
    rounded = _scaled(integers, peaks).to(values.dtype)
    if outliers is not None:
        rounded[:, outliers] = values[:, outliers]
    return rounded


def _rounded_input(threshold: float, x: Tensor) -> Tensor:
    return _rounded_rows(x.detach().reshape(-1, x.shape[-1]), threshold).view(x.shape) if x.numel() else x
