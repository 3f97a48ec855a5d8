"""What torchao's quantized tensors stand for.

AWQ and SmoothQuant scale a weight's columns up and the input down. Both are undone here, so every figure is
taken at the layer's borders, where the two models still mean the same.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qdqlint.report import QParams
from qdqlint.report.figures import Granularity
from qdqlint.worker.flows.in_place.candidates import in_blocks
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.shared_copies import is_plain
from qdqlint.worker.flows.observers import dtype_name, with_scales

_INT8: dict[str, Any] = {"quant_min": -128, "quant_max": 127}


def quantization_of(weight: Tensor) -> Quantization:
    if legacy := _legacy_int8(weight):
        return legacy
    inputs, is_complete = _input_qparams(weight), _is_understood(weight)
    quantize = partial(_quantized_input, weight) if is_complete and inputs else None
    return Quantization(_weight_qparams(weight), partial(_dequantized, weight), inputs, quantize, is_complete)


def _is_understood(weight: Tensor) -> bool:
    """Whether `_dequantized` and `_quantized_input` together do all that the tensor's kernel does."""
    return type(weight).__name__ in ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")


def _legacy_int8(weight: Any) -> Quantization | None:
    """Reads the tensors that int8 configs make by default before torchao 0.18. None for any other."""
    is_dynamic = type(weight).__name__ == "LinearActivationQuantizedTensor"
    affine = weight.original_weight_tensor if is_dynamic else weight
    is_unpacked = type(getattr(affine, "tensor_impl", None)).__name__ == "PlainAQTTensorImpl"
    if not is_unpacked or affine.tensor_impl.int_data.dtype != torch.int8 or affine.quant_min is not None:
        return None
    _, scale, zero_point = affine.tensor_impl.get_plain()
    group_size = affine.block_size[-1] if affine.block_size[-1] < weight.shape[-1] else None
    granularity: Granularity = "per-group" if group_size else "per-channel"
    unscaled = QParams("int8", granularity, symmetric=True, group_size=group_size, **_INT8)
    qparams = with_scales(unscaled, scale, zero_point)
    if not is_dynamic:
        return Quantization(qparams, affine.dequantize)
    if not (name := getattr(weight.input_quant_func, "__name__", "")).startswith("_int8_"):
        return None

    def quantized_input(x: Tensor) -> Any:
        return weight.input_quant_func(x, **weight.quant_kwargs).dequantize().to(x.dtype)

    symmetric = "asymm" not in name
    lowest = -127 if symmetric else -128
    inputs = QParams("int8", "per-token", dynamic=True, symmetric=symmetric, quant_min=lowest, quant_max=127)
    return Quantization(qparams, affine.dequantize, inputs, quantized_input)


def _dequantized(weight: Any) -> Any:
    if is_plain(weight):
        return weight.detach()
    if type(weight).dequantize is Tensor.dequantize:
        # A packed format shows its values to nothing but its kernel.
        identity = torch.eye(weight.shape[-1], dtype=weight.dtype, device=weight.device)
        return torch.nn.functional.linear(identity, weight).T
    pre_scale = getattr(weight, "act_pre_scale", None)
    has_own_rows = _is_understood(weight) and weight.dim() == 2 and weight.block_size[0] == 1

    def part(rows: slice) -> Tensor:
        with torch.inference_mode(weight.is_inference()):  # torchao makes a view in its base's mode only.
            block = weight if rows == slice(None) else weight[rows]
        values: Tensor = block.dequantize()
        return values if pre_scale is None else (values * pre_scale).to(values.dtype)

    return in_blocks(weight, part, has_own_rows)


def _weight_qparams(weight: Any) -> QParams:
    kind, data = type(weight).__name__, getattr(weight, "qdata", None)
    if "Int4" in kind:
        dtype = "int4"
    elif _is_understood(weight) and data is not None:
        dtype = dtype_name(getattr(weight, "target_dtype", data.dtype))
    else:
        dtype = dtype_name(weight.dtype) if is_plain(weight) else kind.removesuffix("Tensor").lower()
    block = getattr(weight, "block_size", None) or weight.shape
    size = block if isinstance(block, int) else math.prod(block)
    granularity: Granularity = "per-group"
    if size == weight.numel() and len(weight) > 1:
        granularity = "per-tensor"
    elif size == weight.numel() // len(weight):
        granularity = "per-channel"
    bits = dtype.removeprefix("int")
    reach = 2 ** (int(bits) - 1) if bits.isdigit() else None
    zero_point = getattr(weight, "zero_point", None)
    qparams = QParams(
        dtype,
        granularity,
        symmetric=(zero_point is None or not zero_point.any()) if _is_understood(weight) else None,
        group_size=size if granularity == "per-group" else None,
        quant_min=reach and -reach,
        quant_max=reach and reach - 1,
    )
    return with_scales(qparams, weight.scale, zero_point) if _is_understood(weight) else qparams


def _input_qparams(weight: Any) -> QParams | None:
    if getattr(weight, "activation_quantization", None):
        return QParams("int8", "per-token", dynamic=True, symmetric=False, **_INT8)
    how = getattr(weight, "act_quant_kwargs", None)
    if how is None:
        return None
    scale = getattr(weight, "act_quant_scale", None)
    granularity: Granularity = "per-tensor" if type(how.granularity).__name__ == "PerTensor" else "per-token"
    if hasattr(how, "float8_dtype"):
        return QParams(dtype_name(how.float8_dtype), granularity, dynamic=scale is None, symmetric=True)
    symmetric = how.mapping_type.name != "ASYMMETRIC"
    qparams = QParams("int8", granularity, dynamic=scale is None, symmetric=symmetric, **_INT8)
    # Under a pre-scale, the static range is not one of the layer's real input.
    if scale is None or weight.act_pre_scale is not None:
        return qparams
    return with_scales(qparams, scale, weight.act_quant_zero_point)


def _quantized_input(weight: Any, x: Tensor) -> Any:
    from torchao.quantization.quantize_.common import _choose_quant_func_and_quantize_tensor
    from torchao.quantization.quantize_.workflows.intx import intx_unpacked_to_int8_tensor as intx

    if getattr(weight, "activation_quantization", None):
        return intx._apply_int8_act_asym_per_token_quant_dequant(x)
    pre_scale = getattr(weight, "act_pre_scale", None)
    quantized = _choose_quant_func_and_quantize_tensor(
        x if pre_scale is None else x * pre_scale,
        weight.act_quant_kwargs,
        getattr(weight, "act_quant_scale", None),
        getattr(weight, "act_quant_zero_point", None),
    ).dequantize()
    return (quantized if pre_scale is None else quantized / pre_scale).to(x.dtype)
