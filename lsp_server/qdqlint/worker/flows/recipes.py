"""The standard candidates of flows whose qconfigs are observers, each one step away from the layer's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qdqlint.report import QParams
from qdqlint.report.backend_limits import INT8_WEIGHTS
from qdqlint.worker.compare.observed import FLOAT_RECIPE, KEEP, OBSERVER_EPS, Recipe, Scheme
from qdqlint.worker.flows.observers import describe_observer

GROUP_SIZE = 32
_WEIGHT_BITS = (4, 5, 6, 8)
OBSERVER_KEYS = ("min-max", "histogram", "percentile")
ACTIVATION_KEYS = {*OBSERVER_KEYS, "symmetric", "affine"}
"""The keys of the candidates that only choose another range for static activations."""
_INT4 = Scheme(QParams("int4", "per-group", symmetric=True, group_size=GROUP_SIZE, quant_min=-8, quant_max=7))
_INT8_WEIGHT = QParams(
    "int8", "per-channel", symmetric=True, observer="min-max", quant_min=-127, quant_max=127
)
_INT8_ACTIVATION = QParams("int8", symmetric=False, quant_min=-128, quant_max=127)


def scheme_of(observer: Any) -> Scheme | None:
    """`observer` is a factory of observers, such as a field of a qconfig."""
    if observer is None:
        return None
    made = observer()
    qparams = describe_observer(made)
    if qparams.dtype == "float32":
        return None
    observes = not qparams.dynamic and qparams.dtype.startswith(("int", "uint")) and not qparams.group_size
    return Scheme(qparams, observer if observes else None, identity=_settings_of(made))


def _settings_of(observer: Any) -> tuple[object, ...]:
    """A key that is equal for observers that were made alike, by whichever factory."""
    parts = ((type(each), vars(each)) for each in observer.modules())
    return tuple(
        (kind, repr([(name, value) for name, value in state.items() if name != "_modules"]))
        for kind, state in parts
    )


def standard_recipes(
    library: ModuleType, weight: QParams | None, activation: QParams | None, fan_in: int | None = None
) -> Iterator[Recipe]:
    """`library` is torchao's or torch.ao's module of observers. Only a linear layer has a `fan_in`."""
    is_static = activation and not activation.dynamic and activation.quant_min is not None
    static = activation if is_static else None
    if weight and weight.quant_min is not None:
        kept = KEEP
        if weight.granularity == "per-tensor":
            kept = _observed(library, _unscaled(weight, granularity="per-channel", observer="min-max"))
            yield Recipe("per-channel", f"{weight.dtype} per-channel", weight=kept)
        inputs = _unscaled(activation or _INT8_ACTIVATION, dynamic=True, symmetric=False, observer=None)
        if static:
            yield Recipe("dynamic", f"{static.dtype} dynamic", kept, Scheme(inputs), None)
        if activation:
            yield Recipe("weight-only", f"{weight.dtype} weight-only", kept, None, None)
        if fan_in and fan_in % GROUP_SIZE == 0 and not weight.group_size:
            yield Recipe("int4-groups", f"int4 in groups of {GROUP_SIZE}", _INT4, Scheme(inputs), None)
    if static:
        yield from _activation_recipes(library, static)
    yield FLOAT_RECIPE


def wider_weights(library: ModuleType, weight: QParams | None) -> list[Recipe]:
    """For a weight of fewer than 8 bits, or in groups, the candidate that has plain int8 channels."""
    if weight is None or weight.quant_min is None or weight.quant_max is None:
        return []
    is_narrow = weight.quant_max - weight.quant_min < 128
    recipe = Recipe(INT8_WEIGHTS, "int8 per-channel weights", weight=_observed(library, _INT8_WEIGHT))
    return [recipe] * bool(is_narrow or weight.group_size)


def weight_formats(weight: QParams | None, shown: Sequence[Recipe]) -> Iterator[Recipe]:
    """Each width per channel, and the present groups, unless one of the `shown` candidates is just that."""
    if weight is None or weight.quant_min is None:
        return
    taken = [each.weight.qparams for each in shown if each.weight and each.inputs is KEEP]
    for bits in _WEIGHT_BITS:
        bounds: dict[str, Any] = {"quant_min": -(2 ** (bits - 1)), "quant_max": 2 ** (bits - 1) - 1}
        dtype = "int4" if bits == 4 else "int8"  # A graph stores every other width as int8.
        wanted = _INT8_WEIGHT if bits == 8 else dataclasses.replace(_INT8_WEIGHT, dtype=dtype, **bounds)
        if not any(is_same_grid(wanted, each) for each in taken):
            yield Recipe(
                f"int{bits}-weights", f"int{bits} per-channel weights", Scheme(wanted), is_format=True
            )
    if is_same_grid(weight, _INT4.qparams):
        yield Recipe("int4-groups", f"int4 in groups of {GROUP_SIZE}", _INT4, is_format=True)


def is_same_grid(one: QParams, other: QParams) -> bool:
    return (one.label, one.quant_min, one.quant_max) == (other.label, other.quant_min, other.quant_max)


def _activation_recipes(library: ModuleType, now: QParams) -> Iterator[Recipe]:
    def recipe(key: str, name: str, **changes: Any) -> Recipe:
        scheme = _observed(library, _unscaled(now, **changes))
        return Recipe(key, name, KEEP, scheme, scheme)

    for kind in OBSERVER_KEYS:
        if kind != now.observer:
            yield recipe(kind, f"{kind} observer", observer=kind)
    other = "affine" if now.symmetric else "symmetric"
    yield recipe(other, f"{other} activations", symmetric=not now.symmetric)
    if now.dtype != "int16":
        wide = {"dtype": "int16", "quant_min": -32767, "quant_max": 32767, "symmetric": True}
        yield recipe("int16", "int16 activations", observer="min-max", **wide)


def _observed(library: ModuleType, qparams: QParams) -> Scheme:
    kinds = {"histogram": library.HistogramObserver, "percentile": _percentile(library)}
    cls = kinds.get(qparams.observer or "", library.MinMaxObserver)
    qscheme = torch.per_tensor_symmetric if qparams.symmetric else torch.per_tensor_affine
    if qparams.granularity == "per-channel":
        cls = library.PerChannelMinMaxObserver
        qscheme = torch.per_channel_symmetric if qparams.symmetric else torch.per_channel_affine
    dtype = getattr(torch, qparams.dtype.replace("int4", "int8"))
    bounds = {"quant_min": qparams.quant_min, "quant_max": qparams.quant_max}
    eps = OBSERVER_EPS if qparams.dtype != "int16" else 2**-20
    return Scheme(qparams, partial(cls, dtype=dtype, qscheme=qscheme, eps=eps, **bounds), identity=qparams)


def _unscaled(qparams: QParams, **changes: Any) -> QParams:
    return dataclasses.replace(qparams, scale=None, scale_min=None, zero_point=None, **changes)


@cache
def _percentile(library: ModuleType) -> type:
    class PercentileObserver(library.MinMaxObserver):  # type: ignore[misc,name-defined]
        """The same as the class that a fix writes into the user's file."""

        def forward(self, x: Tensor) -> Tensor:
            values, tail = x.detach().flatten(), x.numel() // 1000 + 1
            super().forward(torch.stack([values.topk(tail, largest=end).values[-1] for end in (False, True)]))
            return x

    return PercentileObserver
