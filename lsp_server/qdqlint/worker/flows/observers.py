"""What observers and fake-quantize modules say about themselves, in torchao's edition or in torch.ao's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from qdqlint.report import Calibration, QParams
from qdqlint.report.figures import Granularity
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.fake_quant import fake_quantize
from qdqlint.worker.compare.tensors import torch_name

_KINDS = {
    "Histogram": "histogram",
    "Percentile": "percentile",
    "MovingAverage": "moving average",
    "MinMax": "min-max",
}
State = Literal["no data", "not finite", "unbounded", "fine"]


def dtype_name(dtype: Any) -> str:
    name = torch_name(dtype)
    return {"quint8": "uint8", "qint8": "int8", "qint32": "int32", "quint4x2": "uint4"}.get(name, name)


def is_observer(module: Any) -> bool:
    return hasattr(module, "calculate_qparams")


def _inner(observer: Any) -> Any:
    return getattr(observer, "activation_post_process", observer)


def describe_observer(observer: Any) -> QParams:
    inner = _inner(observer)
    scheme = str(getattr(inner, "qscheme", None) or getattr(inner, "mapping_type", "")).lower()
    blocks = getattr(inner, "granularity", None)
    group_size = getattr(blocks, "group_size", None)
    granularity: Granularity = "per-tensor"
    if group_size:
        granularity = "per-group"
    elif type(blocks).__name__ == "PerToken":
        granularity = "per-token"
    elif "per_channel" in scheme or type(blocks).__name__ in ("PerAxis", "PerRow"):
        granularity = "per-channel"
    name = type(inner).__name__
    dynamic = bool(getattr(inner, "is_dynamic", False))
    return QParams(
        dtype_name(getattr(inner, "dtype", None) or getattr(inner, "target_dtype", None)),
        granularity,
        dynamic,
        symmetric="symmetric" in scheme and "asymmetric" not in scheme,
        observer=None if dynamic else next((kind for word, kind in _KINDS.items() if word in name), name),
        group_size=group_size,
        quant_min=getattr(inner, "quant_min", None),
        quant_max=getattr(inner, "quant_max", None),
    )


def with_scales(qparams: QParams, scale: Any, zero_point: Any) -> QParams:
    scales = in_float64(scale).flatten()
    zero_points = in_float64(0 if zero_point is None else zero_point).flatten()
    uniform = bool((zero_points == zero_points[0]).all() and zero_points[0].isfinite())
    return dataclasses.replace(
        qparams,
        scale=scales.max().item(),
        scale_min=scales.min().item(),
        zero_point=int(zero_points[0]) if uniform else None,
    )


def over_whole_dtype(qparams: QParams, dtype: torch.dtype) -> QParams:
    """torch's kernels saturate at the dtype's range. A narrower one in an observer only sets the scale."""
    return dataclasses.replace(qparams, quant_min=torch.iinfo(dtype).min, quant_max=torch.iinfo(dtype).max)


def per_tensor_rounding(qparams: QParams) -> Callable[[Tensor], Tensor]:
    grid: Any = (qparams.scale, qparams.zero_point, qparams.quant_min, qparams.quant_max)
    return lambda x: fake_quantize(x, *grid)


def state_of(observer: Any) -> State:
    inner = _inner(observer)
    low, high = getattr(inner, "min_val", None), getattr(inner, "max_val", None)
    if getattr(inner, "is_dynamic", False) or not isinstance(low, Tensor) or not isinstance(high, Tensor):
        return "fine"
    if not low.numel() or (low > high).all():
        return "no data"
    if low.isnan().any() or high.isnan().any():
        return "not finite"
    return "fine" if low.isfinite().all() and high.isfinite().all() else "unbounded"


def describe_calibration(
    observers: Mapping[str, Sequence[Any]], seen: BatchStore, static: bool
) -> Calibration:
    """`observers` are those that matter, by layer. `static` says whether any watches an activation."""
    states = {layer: {state_of(observer) for observer in found} for layer, found in observers.items()}

    def having(*faults: State) -> tuple[str, ...]:
        return tuple(layer for layer, found in states.items() if found.intersection(faults))

    count = len({id(observer) for found in observers.values() for observer in found}) if static else 0
    calibration = Calibration(seen.count, seen.samples, count, location=seen.fed_at)
    if affected := having("no data"):
        return dataclasses.replace(calibration, fault="no data", affected=affected)
    # An infinity that the model makes itself is a mask, and the fault of its layer.
    if affected := having("not finite") if seen.all_finite else having("not finite", "unbounded"):
        return dataclasses.replace(calibration, fault="not finite", affected=affected)
    if static and seen.count and seen.all_constant:
        return dataclasses.replace(calibration, fault="constant", affected=tuple(observers))
    return calibration
