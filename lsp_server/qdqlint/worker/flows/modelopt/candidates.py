"""Other configs for a layer, each one step away from its own, and applied by the library's own quantizers.

A spelling is a dict of what changes: the `cfg` of a quantizer, None to disable it, or the `algorithm`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import SequentialQuantizer, TensorQuantizer
from torch import Tensor

from qdqlint.report import Layer, QParams
from qdqlint.worker.flows.in_place.candidates import WeightCandidate
from qdqlint.worker.flows.in_place.input_channels import InputChannels
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.spill import loaded
from qdqlint.worker.flows.in_place.transposed import flipped_for, is_linear
from qdqlint.worker.flows.modelopt import quantizers
from qdqlint.worker.flows.modelopt.quantizers import INPUT, WEIGHT

Cfg = dict[str, Any]
_SMALL_BLOCK = 64


def spelling_of(pair: LayerPair, weight: QParams) -> str | None:
    """The library simulates any integers, but exports only 8 bits by channel and 4 bits in blocks."""
    now, inputs = pair.layer.weight_qparams, pair.layer.input_qparams
    if not (now and weight.symmetric) or _has_stages(pair) or (inputs and not inputs[0].quant_max):
        return None
    bits, has_blocks = int(weight.dtype.removeprefix("int")), bool(weight.group_size)
    is_exported = (bits, has_blocks) == (8, False) or ((bits, has_blocks) == (4, True) and not inputs)
    is_present = (now.dtype, bool(now.group_size)) == (weight.dtype, has_blocks)
    return repr({WEIGHT: _cfg(bits, weight.group_size)}) if is_exported or is_present else None


def _cfg(bits: Any, block: int | None = None, axis: int | None = 0) -> Cfg:
    return {"num_bits": bits, **({"block_sizes": {-1: block}} if block else {"axis": axis})}


def _cfg_of(quantizer: Any) -> Cfg:
    key = "block_sizes" if quantizer.block_sizes else "axis"
    return {"num_bits": quantizer.num_bits, key: getattr(quantizer, key)}


def _has_stages(pair: LayerPair) -> bool:
    return isinstance(getattr(pair.counterpart, WEIGHT), SequentialQuantizer)


def candidates_for(
    pair: LayerPair, layers: Sequence[Layer], custom: Mapping[str, Any]
) -> Iterator[WeightCandidate]:
    weight, module = pair.layer.weight_qparams, pair.counterpart
    if not weight or not pair.weight or pair.whole:
        return
    own, own_input = quantizers.stages(getattr(module, WEIGHT)), getattr(module, INPUT, None)
    inputs, bits = next(iter(pair.layer.input_qparams), None), own[0].num_bits
    present = list(map(_cfg_of, own))
    scale, axis = quantizers.pre_scale_of(module), int(getattr(pair.reference, "transposed", False))

    def for_weight(key: str, name: str, cfg: Cfg) -> WeightCandidate:
        return WeightCandidate(key, name, partial(_quantized, [cfg], scale, own_input), repr({WEIGHT: cfg}))

    def for_input(key: str, name: str, cfg: Cfg | None) -> WeightCandidate:
        quantize = partial(_quantized, present, scale, cfg and _made([cfg]))
        return WeightCandidate(key, name, quantize, repr({INPUT: cfg}))

    if weight.granularity == "per-tensor" and weight.quant_max:
        yield for_weight("per-channel", f"{weight.dtype} per-channel", _cfg(bits, axis=axis))
    if weight.quant_max and bits < 8 and not _has_stages(pair):
        yield for_weight("int8", "int8 weights", _cfg(8, axis=axis))
        if is_linear(pair.reference) and (weight.group_size or vars(module)["in_features"]) > _SMALL_BLOCK:
            name = f"{weight.dtype} in groups of {_SMALL_BLOCK}"
            yield for_weight(f"{weight.dtype}-g{_SMALL_BLOCK}", name, _cfg(bits, _SMALL_BLOCK))
    if inputs and inputs.dtype == "float8_e4m3" and weight.dtype.startswith(("int4", "float4")):
        yield for_weight("fp8", "FP8 weights", _cfg((4, 3), axis=None))
    if inputs:
        yield for_input("weight-only", f"{weight.dtype} weight-only", None)
    if inputs and is_linear(pair.reference) and inputs.granularity == "per-tensor" and scale is None:
        input_bits = quantizers.stages(own_input)[0].num_bits
        cfg = {"num_bits": input_bits, "type": "dynamic", "block_sizes": {-1: None}}
        yield for_input("dynamic", f"{inputs.dtype} dynamic per-token", cfg)
    if pair.input_channels:
        yield from _algorithms(pair, weight, present, pair.input_channels)


def _algorithms(
    pair: LayerPair, weight: QParams, present: list[Cfg], channels: InputChannels
) -> Iterator[WeightCandidate]:
    inputs, reference = next(iter(pair.layer.input_qparams), None), pair.reference

    def candidate(key: str, name: str, algorithm: Any, find: Callable[[Tensor], Tensor]) -> WeightCandidate:
        found = cache(lambda: find(flipped_for(reference, loaded(reference.get_parameter("weight")))))

        def quantize(value: Tensor) -> Quantization:
            scale, quantizer = found().to(value), _made([_cfg(8, axis=None)])
            quantizer.pre_quant_scale, quantizer.amax = scale, (channels.peaks.to(value) * scale).max()
            return _quantized(present, scale, quantizer if inputs else None, value)

        return WeightCandidate(key, name, quantize, repr({"algorithm": algorithm}), is_global=True)

    if inputs and (weight.dtype, inputs.label) == ("int8", "int8"):
        half, smoothing = {"method": "smoothquant", "alpha": 0.5}, channels.smoothing_scale
        yield candidate("smoothquant", "SmoothQuant", "smoothquant", partial(smoothing, 1.0))
        yield candidate("smoothquant-0.5", "SmoothQuant at alpha 0.5", half, partial(smoothing, 0.5))
    elif not inputs and weight.group_size:
        yield candidate("awq", "AWQ", "awq_lite", partial(channels.awq_scale, _made(present)))


def _made(cfgs: list[Cfg]) -> Any:
    """Without a calibration, a quantizer takes its ranges from each tensor that it is given."""
    first, *others = (TensorQuantizer(QuantizerAttributeConfig(**each)) for each in cfgs)
    return SequentialQuantizer(first, *others) if others else first


def _quantized(cfgs: list[Cfg], scale: Tensor | None, input_quantizer: Any, weight: Tensor) -> Quantization:
    """The weight is rounded after a division by `scale`, which the input's quantizer makes up for."""
    quantizer, axis = _made(cfgs), cfgs[0].get("axis")
    found = Quantization(
        quantizers.weight_qparams(quantizer),
        lambda: quantizer(weight) if scale is None else quantizer(weight / scale) * scale,
        channel_dim=axis if isinstance(axis, int) else 0,
    )
    return quantizers.with_input(found, input_quantizer)
