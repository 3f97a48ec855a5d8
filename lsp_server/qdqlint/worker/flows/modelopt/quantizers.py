"""What a module's quantizers stand for.

AWQ and SmoothQuant scale a weight's columns up and the input down, and a quantizer may rotate its values.
Both are undone here, so every figure is taken at the layer's borders, where the two models mean the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from modelopt.torch.quantization.nn import SequentialQuantizer, TensorQuantizer
from torch import Tensor, nn

from qdqlint.report import QParams
from qdqlint.report.figures import Granularity
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.flows.in_place.calibration import FIXED_RANGE
from qdqlint.worker.flows.in_place.layers import Quantization, matrices
from qdqlint.worker.flows.in_place.shared_copies import is_plain
from qdqlint.worker.flows.in_place.spill import loaded, weight_address
from qdqlint.worker.flows.in_place.transposed import flipped_for
from qdqlint.worker.flows.observers import with_scales

INPUT, WEIGHT, OUTPUT = ROLES = "input_quantizer", "weight_quantizer", "output_quantizer"
_ROUNDING_STEPS = 4
"""A weight that was only scaled differs from the float one by less than this many times its precision."""


def is_quantizer(module: object) -> bool:
    return isinstance(module, TensorQuantizer | SequentialQuantizer)


def quantizers_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Its own, by name. A module with a stack of weights holds them in lists."""
    for name, child in () if is_quantizer(module) else module.named_children():
        if is_quantizer(child):
            yield name, child
        elif isinstance(child, nn.ModuleList):
            yield from ((f"{name}.{key}", each) for key, each in child.named_children() if is_quantizer(each))


def stages(quantizer: Any) -> list[Any]:
    """W4A8 rounds a weight twice. The first stage gives the stored format."""
    return list(quantizer) if isinstance(quantizer, SequentialQuantizer) else [quantizer]


def rounds(quantizer: Any) -> bool:
    return quantizer is not None and any(each.is_enabled and each._if_quant for each in stages(quantizer))


def quantization_of(reference: nn.Module, counterpart: Any) -> Quantization | None:
    if is_quantizer(reference):
        return with_input(Quantization(), counterpart) if rounds(counterpart) else None
    own = dict(quantizers_of(counterpart))
    if not own.keys() <= set(ROLES):
        return _of_several_weights(reference, own)
    if not own:
        return None
    found = _of_weight(reference, counterpart) if WEIGHT in own else Quantization()
    found = with_input(found, own.get(INPUT))
    if rounds(own.get(OUTPUT)) or getattr(own.get(WEIGHT), "svdquant_lora_a", None) is not None:
        return replace(found, is_complete=False)
    return found if found.weight or found.input else None


def with_input(found: Quantization, quantizer: Any) -> Quantization:
    if not rounds(quantizer):
        return found
    return replace(found, input=_input_qparams(quantizer), quantize_input=partial(_rounded_input, quantizer))


def pre_scale_of(module: Any) -> Tensor | None:
    """What the module multiplies its input by, having divided its weight by it."""
    return getattr(getattr(module, INPUT, None), "pre_quant_scale", None)


def _rounded_input(quantizer: Any, value: Tensor) -> Tensor:
    result: Tensor = quantizer(value)
    for stage in reversed(stages(quantizer)):
        result = _unrotated(stage, result)
        result = result if stage.pre_quant_scale is None else result / stage.pre_quant_scale
    return result


def _unrotated(quantizer: Any, value: Tensor) -> Tensor:
    is_rotated = quantizer.rotate_is_enabled and not quantizer.rotate_back_is_enabled
    return quantizer._rotate_inputs(value) if is_rotated else value


def _of_weight(reference: nn.Module, counterpart: Any) -> Quantization:
    quantizer, stored = counterpart.weight_quantizer, counterpart._parameters.get("weight")
    value, scale = matrices(reference).get("weight"), pre_scale_of(counterpart)
    if value is None or stored is None:  # A parametrization computes it.
        return Quantization(is_complete=not rounds(quantizer))

    value = flipped_for(reference, value)

    def dequantized() -> Tensor:
        with torch.no_grad():
            weight = _unrotated(stages(quantizer)[0], quantizer(counterpart._parameters["weight"]))
            return weight if scale is None else (weight.float() * scale).to(weight.dtype)

    # `fold_weight` writes the rounded values into the weight, and disables the quantizer.
    if not rounds(quantizer) and is_plain(stored):
        tolerance = _ROUNDING_STEPS * torch.finfo(stored.dtype).eps, torch.finfo(stored.dtype).tiny
        if weight_address(stored) == weight_address(value) or dequantized().allclose(
            loaded(value).to(stored), *tolerance
        ):
            return Quantization()
    axis = stages(quantizer)[0].axis
    channel_dim = axis % value.dim() if isinstance(axis, int) else 0
    sizes = {"weight": _packed_bytes(value, quantizer, channel_dim)}
    found = Quantization(weight_qparams(quantizer), dequantized, channel_dim=channel_dim, sizes=sizes)
    return found.laid_out_like(reference)


def _of_several_weights(reference: nn.Module, quantizers: dict[str, Any]) -> Quantization | None:
    """A recurrent layer, or the experts of a mixture. Its quantizers are named after its weights."""
    enabled, weights = {name: x for name, x in quantizers.items() if rounds(x)}, matrices(reference)
    if not (enabled and weights):
        return None
    sizes = {
        key: _packed_bytes(weight, quantizer, 0)
        for key, weight in weights.items()
        for name, quantizer in enabled.items()
        if name.partition(".")[0].removesuffix("s") in (f"{key}_{WEIGHT}", f"{key}_quantizer")
    }
    return Quantization(is_complete=False, sizes=sizes)


def _packed_bytes(weight: Tensor, quantizer: Any, channel_dim: int) -> int:
    """The scales of NVFP4 and MX take one byte each."""
    qparams, blocks = weight_qparams(quantizer), stages(quantizer)[0].block_sizes or {}
    is_narrow = qparams.group_size and "scale_bits" in blocks
    saved = 3 * (weight.numel() // qparams.group_size) if qparams.group_size and is_narrow else 0
    return stored_bytes(weight, qparams, channel_dim) - saved


def weight_qparams(quantizer: Any) -> QParams:
    return _qparams(stages(quantizer)[0], "per-channel")


def _input_qparams(quantizer: Any) -> QParams:
    """A static one that has no range has no `observer`."""
    first = stages(quantizer)[0]
    is_dynamic = bool(first._dynamic or first.is_mx_format)
    qparams = _qparams(first, "per-token" if is_dynamic else "per-channel")
    if first.pre_quant_scale is not None:  # The range is then not one of the layer's real input.
        qparams = replace(qparams, scale=None, scale_min=None, zero_point=None)
    observer = type(first._calibrator).__name__.removesuffix("Calibrator").lower()
    found = FIXED_RANGE if first._use_constant_amax else observer if hasattr(first, "_amax") else None
    return replace(qparams, dynamic=is_dynamic, observer=None if is_dynamic else found)


def _qparams(quantizer: Any, along_axis: Granularity) -> QParams:
    sizes = [size for axis, size in (quantizer.block_sizes or {}).items() if isinstance(axis, int)]
    group_size = torch.Size(filter(None, sizes)).numel() if any(sizes) else None
    granularity = "per-group" if group_size else along_axis if sizes or quantizer.axis is not None else None
    qparams = QParams(
        "custom", granularity or "per-tensor", symmetric=not quantizer.bias, group_size=group_size
    )
    if isinstance(bits := quantizer.num_bits, tuple):
        return replace(qparams, dtype=f"float{1 + sum(bits)}_e{bits[0]}m{bits[1]}")
    if not isinstance(bits, int):
        return qparams
    top = int(quantizer.maxbound)
    lowest = 0 if quantizer.unsigned else -top - (not quantizer.narrow_range)
    qparams = replace(qparams, dtype=f"{'u' * quantizer.unsigned}int{bits}", quant_min=lowest, quant_max=top)
    amax = getattr(quantizer, "_amax", None)
    return qparams if amax is None or quantizer.bias else with_scales(qparams, amax.detach().float() / top, 0)
