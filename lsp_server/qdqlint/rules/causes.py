"""Why a layer is hurt. Each cause quotes the evidence that shows it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from qdqlint.report import Conversion, Evidence, Layer
from qdqlint.rules.finding import Cause
from qdqlint.rules.wording import decibels, listed, number, percent, times

_UNEVEN_WEIGHTS = 4.0
_UNEVEN = 8.0
_WIDER = 4.0
_WIDESPREAD = 0.01
_MATTERS = 0.2
"""The least part of a layer's error that a tensor must make to be named as its cause."""
_CLEARLY_DB = 6.0
_JOINS = {"cat", "concat", "concatenate", "stack"}
_TORCH_ROWS = ("uint8 per-channel", "uint4 per-channel")
_SUMS = {"add", "sub"}
_OTHER_ENGINE = "see whether another `torch.backends.quantized.engine` gets it right"
_CONTIGUOUS = "on QNNPACK, call `.contiguous()` on its input"
_AROUND_A_KERNEL = {
    "prelu": "if it has a single slope, give it one for each channel",
    **dict.fromkeys(("relu6", "hardtanh", "clamp"), _CONTIGUOUS),
}
SATURATION = "kernel-saturation"
BARE_OP = "bare-op"


def cause_of(layer: Layer, conversion: Conversion, layers: Mapping[str, Layer], harms_output: bool) -> Cause:
    """`layers` are those of the conversion, by name."""

    def share(evidence: Evidence) -> float:
        by_gradient = harms_output and any(each.impact_share for each in layer.evidence)
        return evidence.impact_share if by_gradient else evidence.local_share

    suspects = sorted(layer.evidence, key=share, reverse=True)
    if layer.wipes and (cause := _bare_op(layer) or _mixed_ranges(layer)):
        return cause
    in_weight = sum(share(each) for each in suspects if each.role == "weight")
    in_output = sum(share(each) for each in suspects if each.role == "output")
    if cause := (
        _bare_op(layer)
        or _saturation(layer)
        or _summed_bag(layer)
        or _kernel_mismatch(layer)
        or (_tied_weight(layer, conversion, layers) if in_weight >= _MATTERS else None)
        or (_unfused_norm(layer) if in_output >= _MATTERS and in_output >= in_weight else None)
        or (_called_twice(layer) if in_output >= _MATTERS else None)
    ):
        return cause
    # A gradient does not see what a mask does, so the shares say nothing about one.
    masks = (_mask(layer, each, layers) for each in suspects if not (harms_output and each.producer))
    others = (_explain(layer, evidence, layers) for evidence in suspects if share(evidence) >= _MATTERS)
    if cause := next(filter(None, masks), None) or next(filter(None, others), None):
        return cause
    if (in_weight >= _MATTERS or not layer.local) and (cause := _weight_format(layer)):
        return cause
    if suspects and share(suspects[0]) > 0:
        top = suspects[0]
        detail = f"{percent(share(top))} of its error is from rounding {_tensor(top)} to {top.qparams.dtype}"
        return Cause("unknown", f"no single cause found; {detail}")
    return Cause("unknown", "no cause found in the ranges of its tensors")


def _explain(layer: Layer, evidence: Evidence, layers: Mapping[str, Layer]) -> Cause | None:
    if evidence.role == "weight":
        return _uneven_weights(layer, evidence) or _weight_outliers(evidence)
    # A few clipped values are mostly the tip of an outlier or of a large channel, which is the deeper cause.
    clipping, mixed = _clipping(evidence), _mixed_ranges(layer) if evidence.producer is None else None
    if mixed and _has_own_scales(layer):  # Only the sum has one scale then, and uneven data lies deeper.
        mixed = (
            _uneven_channels(evidence)
            or _uneven_slices(evidence)
            or (mixed if evidence.role == "output" else None)
        )
    return (
        (clipping if evidence.clipped >= _WIDESPREAD else None)
        or _shared_observer(evidence, layers)
        or mixed
        or _uneven_channels(evidence)
        or _outliers(evidence)
        or clipping
        or _uneven_slices(evidence)
    )


def _tensor(evidence: Evidence) -> str:
    return f"its input from {evidence.producer}" if evidence.producer else f"its {evidence.role}"


def _peak(evidence: Evidence) -> float:
    return max(-evidence.low, evidence.high)


def _bare_op(layer: Layer) -> Cause | None:
    inputs = (each for each in layer.evidence if each.role == "input" and not each.producer)
    evidence, found = max(inputs, key=lambda each: each.clipping_share, default=None), layer.clipped_by
    if not (found and evidence and (bounds := evidence.qparams.real_range)):
        return None
    share, origin = max(evidence.local_share, evidence.impact_share), found.scale_from or "an operand"
    if share * (evidence.clipping_share if found.clips else 1) < _MATTERS:
        return None
    if not found.clips:
        return Cause(
            BARE_OP,
            f"`{found.op}` is no module, so its result keeps the scale of {origin}, which is too coarse for "
            "the other tensors; give each a `DeQuantStub` before you join them",
        )
    remedy = "run it between a `DeQuantStub` and a `QuantStub`"
    if found.op.endswith(("cat", "concatenate", "stack")):
        remedy = "join the tensors with the `cat` of a `FloatFunctional`"
    return Cause(
        BARE_OP,
        f"its input arrives clipped: `{found.op}` is no module, so its result keeps the range of "
        f"{origin}, {number(bounds[0])} to {number(bounds[1])}, though the values "
        f"span {number(evidence.low)} to {number(evidence.high)} and {percent(evidence.clipped)} lie "
        f"outside; {remedy}",
    )


def _saturation(layer: Layer) -> Cause | None:
    if layer.unsaturated_sqnr_db is None:
        return None
    remedy = "`reduce_range=True` avoids that"
    if (own := layer.output_qparams) and (own.quant_min, own.quant_max) == (0, 127):
        remedy = "its input has all 8 bits, as after a sigmoid or a tanh, so give its weight -64 to 63"
    return Cause(
        SATURATION,
        "this CPU's kernel adds pairs of 8-bit products in 16 bits, and saturates: the same integers give "
        f"{decibels(layer.unsaturated_sqnr_db)} in exact arithmetic; {remedy}",
    )


def _kernel_mismatch(layer: Layer) -> Cause | None:
    if layer.simulated_sqnr_db is None:
        return None
    other_way = _AROUND_A_KERNEL.get(layer.op, _OTHER_ENGINE)
    return Cause(
        "kernel-mismatch",
        "torch's quantized kernel does not compute what the float layer does: with the same scales, exact "
        f"arithmetic gives {decibels(layer.simulated_sqnr_db)}; keep it in float, or {other_way}",
    )


def _summed_bag(layer: Layer) -> Cause | None:
    """With torch's scale for each row, a lookup is as exact as its weight, if the kernel is right."""
    local_db, weight_db, weight = layer.local_sqnr_db, layer.weight_sqnr_db, layer.weight_qparams
    is_torchs = layer.op.startswith("embedding") and weight and weight.label in _TORCH_ROWS
    if not is_torchs or local_db is None or weight_db is None:
        return None
    if local_db > min(_CLEARLY_DB, weight_db - _CLEARLY_DB):
        return None
    return Cause(
        "ignored-mode",
        f"its weight is at {decibels(weight_db)}, but torch's quantized `EmbeddingBag` sums its rows "
        'whatever `mode` says; keep it in float, or use `mode="sum"` and divide by the size of each bag',
    )


def _tied_weight(layer: Layer, conversion: Conversion, layers: Mapping[str, Layer]) -> Cause | None:
    def is_meant(each: Layer) -> bool:
        return each.override is not None and not conversion.overrides[each.override].excludes

    meant = [name for name in layer.tied_to if layers[name].quantized and is_meant(layers[name])]
    if is_meant(layer) or not meant:
        return None
    return Cause(
        "tied-weight",
        f"your config does not quantize it, but it shares its weight with {listed(meant)}, "
        f"so quantizing that changed both ({decibels(layer.weight_sqnr_db)} in the weight)",
    )


def _unfused_norm(layer: Layer) -> Cause | None:
    found = layer.unfused_norm
    if not found or found.sqnr_db > found.fused_sqnr_db - _CLEARLY_DB:
        return None
    return Cause(
        "unfused-norm",
        f"its output is rounded before the batch norm {found.norm}, which magnifies that error to "
        f"{decibels(found.sqnr_db)}; rounding after the norm, as when the two are fused, "
        f"gives {decibels(found.fused_sqnr_db)}",
    )


def _called_twice(layer: Layer) -> Cause | None:
    peaks = [peak for peak in layer.call_peaks if peak > 0]
    if not peaks or max(peaks) < _WIDER * min(peaks):
        return None
    return Cause(
        "shared-observer",
        f"it is called {len(layer.call_peaks)} times, and one scale serves all calls: its output reaches "
        f"{number(max(peaks))} in one and only {number(min(peaks))} in another "
        f"({times(max(peaks) / min(peaks))}); give each call a module of its own",
    )


def _uneven_weights(layer: Layer, evidence: Evidence) -> Cause | None:
    if evidence.qparams.granularity != "per-tensor" or evidence.channel_ratio < _UNEVEN_WEIGHTS:
        return None
    unit = "filter" if layer.op.startswith("conv") else "row"
    return Cause(
        "weight-range",
        f"{unit} {evidence.largest_channel} of the weight is {times(evidence.channel_ratio)} the median, "
        f"and all {evidence.channels} {unit}s share one scale instead of one per channel",
    )


def _weight_outliers(evidence: Evidence) -> Cause | None:
    if not evidence.bulk or _peak(evidence) < _UNEVEN * evidence.bulk:
        return None
    return Cause(
        "weight-outliers",
        f"outliers in the weight reach {number(_peak(evidence))}, while 99% of its values stay within "
        f"{number(evidence.bulk)} ({times(_peak(evidence) / evidence.bulk)})",
    )


def _weight_format(layer: Layer) -> Cause | None:
    if not layer.weight_qparams or layer.weight_qparams.dtype != "fp4":
        return None
    text = "its weight is in FP4, the library's default; NF4 has the same size, and "
    others = [each.local_sqnr_db for each in layer.candidates if each.weight and each.weight.dtype == "nf4"]
    if not others or layer.local_sqnr_db is None:
        return Cause("weight-format", f"{text}fits most weights better")
    # A layer that fares far worse than its weight suffers from its inputs, in any format.
    if not (layer.weight_sqnr_db or 0.0) - _CLEARLY_DB < layer.local_sqnr_db < max(others):
        return None
    return Cause("weight-format", f"{text}gives this layer {decibels(max(others))}")


def _mask(layer: Layer, evidence: Evidence, layers: Mapping[str, Layer]) -> Cause | None:
    if evidence.mask is None:
        return None
    maker = layers.get(evidence.producer or "", layer if evidence.role == "output" else None)
    if maker and maker.weight_bytes:  # A weight makes no mask, but a dead channel looks like one.
        return Cause(
            "activation-channels",
            f"a channel of {_tensor(evidence)} sits near {number(evidence.mask)} while the others stay "
            f"within {number(_peak(evidence))}, and all channels share one scale",
        )
    bounds, scale = evidence.qparams.real_range, evidence.qparams.scale
    holds = f"{_tensor(evidence)} holds the mask {'constant' if math.isfinite(evidence.mask) else 'value'}"
    holds += f" {number(evidence.mask)} beside values of at most {number(_peak(evidence))}"
    if scale is None or not bounds or not scale < _peak(evidence) / _UNEVEN:
        step = f" to {number(scale)}" if scale else ""
        return Cause("mask-constant", f"{holds}, which stretches the quantization step{step}")
    return Cause("mask-constant", f"{holds}, and quantization clips it to {number(bounds[0])}")


def _clipping(evidence: Evidence) -> Cause | None:
    bounds = evidence.qparams.real_range
    if not bounds or evidence.clipping_share < 0.5:
        return None
    return Cause(
        "clipping",
        f"calibration does not fit the data: {_tensor(evidence)} spans {number(evidence.low)} to "
        f"{number(evidence.high)}, but its range is {number(bounds[0])} to {number(bounds[1])}; clipping "
        f"{percent(evidence.clipped)} of the values makes {percent(evidence.clipping_share)} of its error",
    )


def _shared_observer(evidence: Evidence, layers: Mapping[str, Layer]) -> Cause | None:
    outputs = ((name, each) for name in evidence.shared_with for each in layers[name].evidence)
    peaks = {name: _peak(each) for name, each in outputs if each.role == "output"}
    reach = max(map(abs, evidence.qparams.real_range or [0.0]))
    if not evidence.shared_with or reach < _WIDER * _peak(evidence):
        return None
    names = sorted(evidence.shared_with, key=lambda name: -peaks.get(name, 0.0))
    return Cause(
        "shared-observer",
        f"{_tensor(evidence)} stays within {number(_peak(evidence))}, but shares an observer with "
        f"{listed(names)}, which stretches its range to {number(reach)}",
    )


def _has_own_scales(layer: Layer) -> bool:
    """Whether it is a sum that does not round its inputs to one grid."""
    scales = [each.scale for each in layer.input_qparams]
    return layer.op in _SUMS and (len(scales) < 2 or len(set(scales)) > 1)


def _mixed_ranges(layer: Layer) -> Cause | None:
    peaks = [peak for peak in layer.input_peaks if peak > 0]
    if layer.op not in _JOINS | _SUMS or not peaks or max(peaks) < _UNEVEN * min(peaks):
        return None
    what = f"inputs of very different range share one scale in this {layer.op}"
    if _has_own_scales(layer):
        what = f"the result of this {layer.op} is rounded in steps that suit only its larger input"
    return Cause(
        "mixed-ranges",
        f"{what}: one reaches {number(max(peaks))} and another only {number(min(peaks))} "
        f"({times(max(peaks) / min(peaks))})",
    )


def _uneven_slices(evidence: Evidence) -> Cause | None:
    if evidence.slice_ratio < _UNEVEN:
        return None
    return Cause(
        "activation-channels",
        f"index {evidence.largest_slice} along dimension 1 of {_tensor(evidence)} is "
        f"{times(evidence.slice_ratio)} the median, and sets the scale of that whole tensor",
    )


def _uneven_channels(evidence: Evidence) -> Cause | None:
    # A peak far beyond what the channel's size explains is an outlier.
    is_spike = _peak(evidence) > _WIDER * evidence.channel_ratio * evidence.bulk
    if evidence.channel_ratio < _UNEVEN or is_spike:
        return None
    return Cause(
        "activation-channels",
        f"channel {evidence.largest_channel} of {_tensor(evidence)} is {times(evidence.channel_ratio)} the "
        f"median, and all {evidence.channels} activation channels share one scale",
    )


def _outliers(evidence: Evidence) -> Cause | None:
    # Outliers that only calibration saw stretch the range just the same.
    reach = max(map(abs, evidence.qparams.real_range or [_peak(evidence)]))
    if not evidence.bulk or reach < _UNEVEN * evidence.bulk:
        return None
    return Cause(
        "activation-outliers",
        f"outliers stretch the range of {_tensor(evidence)} to {number(reach)}, while 99% of its values "
        f"stay within {number(evidence.bulk)} ({times(reach / evidence.bulk)})",
    )
