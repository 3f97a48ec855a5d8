"""What torch's quantized modules are, and the weights that they hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic.modules.fused import _FusedModule

from qdqlint.report import QParams
from qdqlint.report.figures import Granularity
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.flows.in_place.layers import side_by_side
from qdqlint.worker.flows.native.functional_module import FunctionalModule
from qdqlint.worker.flows.observers import dtype_name, with_scales

RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_CONTAINERS = (quantized.LSTM, quantized.MultiheadAttention, quantized.FloatFunctional)
_LOSSLESS = (quantized.DeQuantize, quantized.Dropout, quantized.ReLU6)
_BOUNDS = {"int8": (-128, 127), "uint8": (0, 255), "uint4": (0, 15)}


def _home(module: nn.Module) -> list[str]:
    homes = (cls.__module__ for cls in type(module).__mro__)
    return next((home.split(".") for home in homes if home.startswith("torch.ao.nn.")), [])


def is_kernel(module: nn.Module) -> bool:
    """Whether the module rounds something itself. A quantized LSTM or attention leaves that to its parts."""
    if isinstance(module, FunctionalModule):
        return isinstance(module.real, quantized.QFunctional)
    return "quantized" in _home(module) and not isinstance(module, _CONTAINERS + _LOSSLESS)


def float_form(module: nn.Module) -> Callable[[Tensor], Any] | None:
    """For torch's activations and pools that `convert` gives no scale, what they compute in float."""
    if isinstance(module, quantized.ReLU6):
        return nn.functional.relu6
    is_plain = type(module).__module__ in ("torch.nn.modules.activation", "torch.nn.modules.pooling")
    return module.forward if is_plain and not module.training and not list(module.parameters()) else None


def is_dynamic(module: nn.Module) -> bool:
    return "dynamic" in _home(module)


def is_reference(module: nn.Module) -> bool:
    return "reference" in _home(module)


def has_static_output(module: nn.Module) -> bool:
    return is_kernel(module) and not is_dynamic(module) and hasattr(module, "zero_point")


def takes_quantized(module: nn.Module) -> bool:
    return has_static_output(module) and not isinstance(module, quantized.Quantize)


def is_fused(module: nn.Module) -> bool:
    return isinstance(module, _FusedModule)


def head_of(module: nn.Module) -> nn.Module:
    return next(module.children()) if is_fused(module) else module


def matrices(reference: nn.Module) -> dict[str, Tensor]:
    """The weights of a float layer, by their names in it."""
    head, prefix = head_of(reference), "0." * is_fused(reference)
    own = head.named_parameters(recurse=isinstance(head, nn.MultiheadAttention))
    return {prefix + name: value.detach() for name, value in own if value.dim() > 1 and "weight" in name}


def stored_weight(module: Any, count: int) -> tuple[Tensor, QParams] | None:
    """A kernel's weight, dequantized, with its qparams. The float layer has `count` matrices."""
    if hasattr(module, "get_quantized_weight"):
        grid = module.weight_dtype, module.weight_qscheme, module.weight_scale, module.weight_zero_point
        return module.get_weight().detach(), _qparams(*grid)
    if callable(getattr(module, "weight", None)):
        found = [module.weight()]
    elif is_dynamic(module) and hasattr(module, "get_weight"):
        found = list(module.get_weight().values())
    else:
        return None
    if len(found) != count:
        return None
    return side_by_side([each.dequantize() for each in found]), _packed_qparams(found)


def _qparams(dtype: torch.dtype, qscheme: Any, scales: Any, zero_points: Any) -> QParams:
    if (name := dtype_name(dtype)) not in _BOUNDS:
        return QParams(name)
    granularity: Granularity = "per-channel" if "channel" in str(qscheme) else "per-tensor"
    unscaled = QParams(name, granularity, quant_min=_BOUNDS[name][0], quant_max=_BOUNDS[name][1])
    return with_scales(unscaled, scales, zero_points)


def _packed_qparams(weights: list[Tensor]) -> QParams:
    if not (first := weights[0]).is_quantized:
        return QParams("float16")
    if "channel" in str(first.qscheme()):
        scales = torch.cat([each.q_per_channel_scales() for each in weights])
        zero_points = torch.cat([each.q_per_channel_zero_points() for each in weights])
    else:
        scales, zero_points = in_float64([(each.q_scale(), each.q_zero_point()) for each in weights]).T
    qparams = _qparams(first.dtype, first.qscheme(), scales, zero_points)
    return dataclasses.replace(qparams, symmetric=qparams.dtype == "int8" and not zero_points.any())


def has_float16_kernels() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm")


def dynamic_input() -> QParams:
    """Dynamic kernels give up one bit against overflow, except QNNPACK's."""
    levels = 255 if torch.backends.quantized.engine == "qnnpack" else 127
    return QParams("uint8", dynamic=True, symmetric=False, quant_min=0, quant_max=levels)


def kernel_input(value: Tensor) -> Tensor:
    """Under autocast a float layer gives 16 bits, where the quantized one gives the next kernel float32."""
    return value.float() if value.is_floating_point() else value


def round_dynamically(value: Tensor) -> Tensor:
    value = kernel_input(value)
    grid = torch._choose_qparams_per_tensor(value, dynamic_input().quant_max == 127)
    return torch.quantize_per_tensor(value, *grid, torch.quint8).dequantize()
