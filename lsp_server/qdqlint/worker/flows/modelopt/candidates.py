"""Other configs for a layer, each one step away from its own, and applied by the library's own quantizers.

A spelling is a dict of what changes: the `cfg` of a quantizer, None to disable it, or the `algorithm`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.report import Layer, QParams
from qdqlint.worker.flows.in_place.candidates import WeightCandidate
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.spill import loaded
from qdqlint.worker.flows.modelopt import quantizers
from qdqlint.worker.flows.modelopt.calibration import InputChannels, inputs_of
from qdqlint.worker.flows.modelopt.quantizers import INPUT, WEIGHT

Cfg = dict[str, Any]
_EXPORTED_BITS = (4, 8)
"""The library simulates any number of bits, but exports no other integers."""
_SMALL_BLOCK = 64
_SEARCHED_ROWS = 64
_SCALE_LIMITS = 1e-4, 1e4


def spelling_of(pair: LayerPair, weight: QParams) -> str | None:
    """Four bits are exported only in blocks, and integer weights go with float or integer inputs."""
    now, inputs = pair.layer.weight_qparams, pair.layer.input_qparams
    bits = int(weight.dtype.removeprefix("int"))
    is_exported = bits in _EXPORTED_BITS and (bits == 8) == (weight.group_size is None)
    is_present = (
        now is not None and now.dtype == weight.dtype and bool(now.group_size) == bool(weight.group_size)
    )
    if not (now and weight.symmetric and (is_exported or is_present)) or _has_stages(pair):
        return None
    if quantizers.is_transposed(pair.reference):
        return None
    if inputs and not (inputs[0].quant_max and (bits == 8 or is_present)):
        return None
    return repr({WEIGHT: _cfg(bits, weight.group_size)})


def _cfg(bits: Any, block: int | None = None, axis: int | None = 0) -> Cfg:
    return {"num_bits": bits, **({"block_sizes": {-1: block}} if block else {"axis": axis})}


def _has_stages(pair: LayerPair) -> bool:
    return isinstance(getattr(pair.counterpart, WEIGHT), nn.Sequential)


def candidates_for(
    pair: LayerPair, layers: Sequence[Layer], custom: Mapping[str, Any]
) -> Iterator[WeightCandidate]:
    is_transposed = quantizers.is_transposed(pair.reference)
    for each in _candidates(pair):
        yield replace(each, quantize=partial(_transposing, each.quantize)) if is_transposed else each


def _transposing(quantize: Callable[[Tensor], Quantization], weight: Tensor) -> Quantization:
    found = quantize(weight.T)
    dequantized = found.dequantized
    assert dequantized
    return replace(found, dequantized=lambda: dequantized().T, channel_dim=1 - found.channel_dim)


def _float_weight(pair: LayerPair) -> Tensor:
    """As the library holds it."""
    value = loaded(pair.reference.get_parameter("weight"))
    return value.T if quantizers.is_transposed(pair.reference) else value


def _candidates(pair: LayerPair) -> Iterator[WeightCandidate]:
    weight, module = pair.layer.weight_qparams, pair.counterpart
    if not weight or not pair.weight or pair.whole:
        return
    own, own_input = quantizers.stages(getattr(module, WEIGHT)), getattr(module, INPUT, None)
    inputs, bits = next(iter(pair.layer.input_qparams), None), own[0].num_bits
    present = [{"num_bits": each.num_bits} | _blocks_of(each) for each in own]
    scale, is_linear = quantizers.pre_scale_of(module), quantizers.is_linear(pair.reference)
    axis = 1 if getattr(pair.reference, "transposed", False) else 0

    def for_weight(key: str, name: str, cfg: Cfg) -> WeightCandidate:
        quantize = partial(_quantized, [cfg], scale, own_input, None)
        return WeightCandidate(key, name, quantize, repr({WEIGHT: cfg}))

    if weight.granularity == "per-tensor" and weight.quant_max:
        yield for_weight("per-channel", f"{weight.dtype} per-channel", _cfg(bits, axis=axis))
    if weight.quant_max and bits < 8 and not _has_stages(pair):
        yield for_weight("int8", "int8 weights", _cfg(8, axis=axis))
        if is_linear and (weight.group_size or vars(module)["in_features"]) > _SMALL_BLOCK:
            name = f"{weight.dtype} in groups of {_SMALL_BLOCK}"
            yield for_weight(f"{weight.dtype}-g{_SMALL_BLOCK}", name, _cfg(bits, _SMALL_BLOCK))
    if inputs and inputs.dtype == "float8_e4m3" and weight.dtype.startswith(("int4", "float4")):
        yield for_weight("fp8", "FP8 weights", _cfg((4, 3), axis=None))
    if inputs:
        quantize = partial(_quantized, present, scale, None, None)
        yield WeightCandidate("weight-only", f"{weight.dtype} weight-only", quantize, repr({INPUT: None}))
    if inputs and is_linear and inputs.granularity == "per-tensor" and scale is None:
        cfg = {
            "num_bits": quantizers.stages(own_input)[0].num_bits,
            "type": "dynamic",
            "block_sizes": {-1: None},
        }
        quantize = partial(_quantized, present, None, _made([cfg]), None)
        yield WeightCandidate("dynamic", f"{inputs.dtype} dynamic per-token", quantize, repr({INPUT: cfg}))
    if is_linear and scale is None and (channels := inputs_of(module)):
        yield from _algorithms(pair, present, channels)


def _blocks_of(quantizer: Any) -> Cfg:
    return {"block_sizes": quantizer.block_sizes} if quantizer.block_sizes else {"axis": quantizer.axis}


def _algorithms(pair: LayerPair, present: list[Cfg], channels: InputChannels) -> Iterator[WeightCandidate]:
    """These estimate what the library's own would do, from sums over its calibration inputs."""
    weight, inputs = pair.layer.weight_qparams, next(iter(pair.layer.input_qparams), None)
    assert weight

    def candidate(key: str, name: str, algorithm: Any, find: Callable[[Tensor], Tensor]) -> WeightCandidate:
        found = cache(lambda: find(_float_weight(pair)))

        def quantize(value: Tensor) -> Quantization:
            scale, quantizer = found().to(value), None
            if inputs:
                quantizer = _made([_cfg(8, axis=None)])
                quantizer.amax = (channels.peaks.to(value) * scale).max()
            return _quantized(present, scale, quantizer, scale, value)

        return WeightCandidate(key, name, quantize, repr({"algorithm": algorithm}), is_global=True)

    if inputs and (weight.dtype, inputs.label) == ("int8", "int8"):
        half = {"method": "smoothquant", "alpha": 0.5}
        yield candidate("smoothquant", "SmoothQuant", "smoothquant", partial(_smoothing, channels, 1.0))
        yield candidate(
            "smoothquant-0.5", "SmoothQuant at alpha 0.5", half, partial(_smoothing, channels, 0.5)
        )
    elif not inputs and weight.group_size:
        yield candidate("awq", "AWQ", "awq_lite", partial(_awq_scale, channels, present))


def _smoothing(channels: InputChannels, alpha: float, weight: Tensor) -> Tensor:
    scale = weight.abs().amax(0).float().pow(1 - alpha) / channels.peaks.to(weight.device).pow(alpha)
    return scale.nan_to_num(1.0, 1.0).clamp(*_SCALE_LIMITS)


def _awq_scale(channels: InputChannels, cfgs: list[Cfg], weight: Tensor) -> Tensor:
    """The best for some of the rows, taking the input's channels to be independent."""
    rows = weight[:: max(1, len(weight) // _SEARCHED_ROWS)].float()
    sizes, energies = (channels.magnitudes / channels.rows).to(rows), channels.energies.to(rows)
    spread = (rows.abs() / rows.abs().amax(1, keepdim=True).clamp(min=1e-30)).mean(0).clamp(min=1e-30)
    gains = [(sizes.pow(step / 10) / spread.pow(1 - step / 10)).clamp(*_SCALE_LIMITS) for step in range(11)]
    scales = [(each.max() * each.min()).sqrt() / each for each in gains]
    losses = [((_rounded(_made(cfgs), each, rows) - rows).square() * energies).sum() for each in scales]
    return scales[int(torch.stack(losses).argmin())]


def _made(cfgs: list[Cfg]) -> Any:
    """Without a calibration, a quantizer takes its ranges from each tensor that it is given."""
    from modelopt.torch.quantization import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import SequentialQuantizer, TensorQuantizer

    first, *others = (TensorQuantizer(QuantizerAttributeConfig(**each)) for each in cfgs)
    return SequentialQuantizer(first, *others) if others else first


def _rounded(quantizer: Any, scale: Tensor | None, weight: Tensor) -> Tensor:
    return quantizers.rounded(quantizer, None if scale is None else 1 / scale, weight)


def _quantized(
    cfgs: list[Cfg], scale: Tensor | None, input_quantizer: Any, input_scale: Tensor | None, weight: Tensor
) -> Quantization:
    """The weight is divided by `scale`. `input_scale` is that too, unless the quantizer has it already."""
    quantizer, axis = _made(cfgs), cfgs[0].get("axis")
    found = Quantization(
        quantizers.weight_qparams(quantizer),
        partial(_rounded, quantizer, scale, weight),
        channel_dim=axis if isinstance(axis, int) else 0,
    )
    return quantizers.with_input(found, input_quantizer, input_scale)
