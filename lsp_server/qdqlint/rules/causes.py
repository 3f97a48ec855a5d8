"""Why a layer is hurt. Each cause quotes the evidence that shows it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from qdqlint.report import Evidence, Layer
from qdqlint.rules.finding import Cause
from qdqlint.rules.wording import listed, number, percent, times

_UNEVEN_WEIGHTS = 4.0
_UNEVEN = 8.0
_WIDER = 4.0
_WIDESPREAD = 0.01
_MATTERS = 0.2
"""The least part of a layer's error that a tensor must make to be named as its cause."""
_JOINS = {"cat", "concat", "concatenate", "stack", "add", "sub"}


def cause_of(layer: Layer, layers: Mapping[str, Layer], harms_output: bool) -> Cause:
    def share(evidence: Evidence) -> float:
        by_gradient = harms_output and any(each.impact_share for each in layer.evidence)
        return evidence.impact_share if by_gradient else evidence.local_share

    suspects = sorted(layer.evidence, key=share, reverse=True)
    if layer.wipes and (cause := _mixed_ranges(layer)):
        return cause
    # A gradient does not see what a mask does, so the shares say nothing about one.
    masks = (_mask(layer, each, layers) for each in suspects if not (harms_output and each.producer))
    others = (_explain(layer, evidence, layers) for evidence in suspects if share(evidence) >= _MATTERS)
    if cause := next(filter(None, masks), None) or next(filter(None, others), None):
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
    clipping = _clipping(evidence)
    return (
        (clipping if evidence.clipped >= _WIDESPREAD else None)
        or _shared_observer(evidence, layers)
        or (_mixed_ranges(layer) if evidence.producer is None else None)
        or _uneven_channels(evidence)
        or _outliers(evidence)
        or clipping
    )


def _tensor(evidence: Evidence) -> str:
    return f"its input from {evidence.producer}" if evidence.producer else f"its {evidence.role}"


def _peak(evidence: Evidence) -> float:
    return max(-evidence.low, evidence.high)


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


def _mixed_ranges(layer: Layer) -> Cause | None:
    peaks = [peak for peak in layer.input_peaks if peak > 0]
    if layer.op not in _JOINS or not peaks or max(peaks) < _UNEVEN * min(peaks):
        return None
    return Cause(
        "mixed-ranges",
        f"inputs of very different range share one scale in this {layer.op}: one reaches "
        f"{number(max(peaks))} and another only {number(min(peaks))} ({times(max(peaks) / min(peaks))})",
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
