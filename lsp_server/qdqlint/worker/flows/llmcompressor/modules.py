"""Reads the modules that compressed-tensors has given a scheme, and copies them packed or unpacked."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationStatus, forward_quantize
from compressed_tensors.quantization.utils import is_module_quantized
from compressed_tensors.utils import get_direct_state_dict
from torch import Tensor, nn

from qdqlint.report import QParams
from qdqlint.report.figures import Granularity
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.shared_copies import frozen_parameter, shared_copy

_FLOATS = {8: "float8_e4m3fn", 6: "float6_e2m3fn", 4: "float4_e2m1fn"}
_GRANULARITIES: dict[str, Granularity] = {
    "tensor": "per-tensor",
    "channel": "per-channel",
    "token": "per-token",
}


def scheme_of(module: nn.Module) -> Any:
    """None unless it is a quantized layer. An attention's scheme is for its cache."""
    is_layer = isinstance(module, nn.Linear | nn.Embedding) and is_module_quantized(module)
    return module.quantization_scheme if is_layer else None


def has_schemes(model: nn.Module) -> bool:
    return any(map(is_module_quantized, model.modules()))


def qparams_of(args: Any, scale: Tensor | None = None, zero_point: Tensor | None = None) -> QParams:
    is_integer, reach = args.type == "int", 2 ** (args.num_bits - 1)
    rows, columns = args.block_structure or (1, max(args.group_size or 0, 0))
    points = None if zero_point is None or args.symmetric else zero_point.unique()
    is_by_row = args.strategy == "group" and scale is not None and scale.shape[-1] == 1
    return QParams(
        f"int{args.num_bits}" if is_integer else _FLOATS[args.num_bits],
        "per-channel" if is_by_row else _GRANULARITIES.get(args.strategy, "per-group"),
        dynamic=bool(args.dynamic),
        symmetric=args.symmetric,
        observer=args.observer,
        group_size=None if is_by_row else rows * columns or None,
        quant_min=-reach if is_integer else None,
        quant_max=reach - 1 if is_integer else None,
        scale=None if scale is None else float(scale.float().max()),
        scale_min=None if scale is None else float(scale.float().min()),
        zero_point=0 if points is None else int(points) if len(points) == 1 else None,
    )


def with_inputs(module: nn.Module, args: Any, **weight: Any) -> Quantization:
    """`args` round the input as the module would, with its own scales where they are static."""
    if args is None or isinstance(module, nn.Embedding):
        return Quantization(**weight)
    qparams = qparams_of(args) if args.dynamic else _stored_qparams(module, "input", args)
    rounding = partial(forward_quantize, module, base_name="input", args=args)
    return Quantization(input=qparams, quantize_input=rounding, **weight)


def quantization_of(module: nn.Module) -> Quantization | None:
    if (scheme := scheme_of(module)) is None or not getattr(module, "quantization_enabled", True):
        return None
    is_complete = not (scheme.output_activations or has_online_transform(module))
    if (args := scheme.weights) is None:
        return with_inputs(module, scheme.input_activations, is_complete=is_complete)
    weight: Any = module.weight
    sizes = {}
    if args.scale_dtype and not args.dynamic:
        scales = module.get_parameter("weight_scale").numel() * args.scale_dtype.itemsize
        sizes["weight"] = weight.numel() * args.num_bits // 8 + scales
    return with_inputs(
        module,
        scheme.input_activations,
        weight=_stored_qparams(module, "weight", args),
        dequantized=lambda: forward_quantize(module, weight.detach(), "weight", args),
        is_complete=is_complete,
        sizes=sizes,
    )


def _stored_qparams(module: nn.Module, tensor: str, args: Any) -> QParams:
    return qparams_of(args, *(getattr(module, f"{tensor}_{x}", None) for x in ("scale", "zero_point")))


def has_online_transform(module: nn.Module) -> bool:
    """A rotation that cannot be fused into a weight is a child of the layer, which a hook calls."""
    return next(module.children(), None) is not None


def unpacked(model: nn.Module) -> nn.Module:
    """A packed model unpacks itself at its first call. This copy spares the user's model that change."""
    packed = {x for x in model.modules() if scheme_of(x) and _is_packed(x)}

    def unpack(module: nn.Module, copy: nn.Module) -> nn.Module:
        if hook := vars(copy).pop("ct_decompress_hook", None):
            copy._forward_pre_hooks.pop(hook.id, None)
        if module in packed:
            state = _compressor(copy).decompress(get_direct_state_dict(copy), scheme_of(copy))
            _replace_parameters(copy, state)
            vars(copy)["quantization_status"] = QuantizationStatus.DECOMPRESSED
        return copy

    return shared_copy(model, unpack) if packed else model


def as_saved(model: nn.Module) -> nn.Module:
    """A copy whose layers have the shapes and dtypes that `save_pretrained` packs them to, and no values."""
    layouts: dict[Any, dict[str, Tensor | None]] = {}

    def pack(module: nn.Module, copy: nn.Module) -> nn.Module:
        if (scheme := scheme_of(copy)) is None:
            return copy
        state = get_direct_state_dict(copy)
        shapes = tuple((name, x.shape, x.dtype) for name, x in state.items() if x is not None)
        if (key := (id(scheme), type(copy), shapes)) not in layouts:
            layouts[key] = _compressor(copy).compress(state, scheme)
        empty = {name: torch.empty_like(x, device="cpu") for name, x in layouts[key].items() if x is not None}
        _replace_parameters(copy, empty)
        return copy

    return shared_copy(model, pack)


def _is_packed(module: nn.Module) -> bool:
    return bool(module.quantization_status == QuantizationStatus.COMPRESSED)


def _compressor(module: nn.Module) -> Any:
    scheme = scheme_of(module)
    name = (_is_packed(module) and scheme.format) or infer_module_format(type(module), scheme)
    return BaseCompressor.get_value_from_registry(getattr(name, "value", name))


def _replace_parameters(module: nn.Module, values: dict[str, Any]) -> None:
    module._parameters = {name: x if x is None else frozen_parameter(x) for name, x in values.items()}
