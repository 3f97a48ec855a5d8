"""The standard candidates of flows whose qconfigs are observers, each one step away from the layer's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qdqlint.report import QParams
from qdqlint.worker.compare.observed import FLOAT_RECIPE, KEEP, Recipe, Scheme
from qdqlint.worker.flows.observers import describe_observer

GROUP_SIZE = 32
_EPS = 2**-12
_INT8_ACTIVATION = QParams("int8", symmetric=False, quant_min=-128, quant_max=127)


def scheme_of(observer: Any) -> Scheme | None:
    """`observer` makes one, as a qconfig's fields do."""
    if observer is None:
        return None
    made = observer()
    qparams = describe_observer(made)
    if qparams.dtype == "float32":
        return None
    observes = not qparams.dynamic and qparams.dtype.startswith(("int", "uint")) and not qparams.group_size
    return Scheme(qparams, observer if observes else None, identity=_settings_of(made))


def _settings_of(observer: Any) -> tuple[object, ...]:
    """Equal for observers that were made alike, by whichever factory."""
    parts = ((type(each), vars(each)) for each in observer.modules())
    return tuple(
        (kind, repr([(name, value) for name, value in state.items() if name != "_modules"]))
        for kind, state in parts
    )


class StandardRecipes:
    """Makes the standard candidates from the observers in `library`, which is torchao's or torch.ao's."""

    def __init__(self, library: ModuleType) -> None:
        self._library = library
        self._observed = cache(self._observed)  # type: ignore[method-assign]

    def recipes(
        self, weight: QParams | None, activation: QParams | None, fan_in: int | None
    ) -> Iterator[Recipe]:
        """`fan_in` is that of a linear layer, and None for any other."""
        is_static = activation and not activation.dynamic and activation.quant_min is not None
        static = activation if is_static else None
        if weight and weight.quant_min is not None:
            per_channel = self._observed(_unscaled(weight, granularity="per-channel", observer="min-max"))
            if weight.granularity == "per-tensor":
                yield Recipe("per-channel", f"{weight.dtype} per-channel", weight=per_channel)
            kept = per_channel if weight.granularity == "per-tensor" else KEEP
            dynamic = Scheme(
                _unscaled(activation or _INT8_ACTIVATION, dynamic=True, symmetric=False, observer=None)
            )
            if static:
                yield Recipe("dynamic", f"{static.dtype} dynamic", kept, dynamic, None)
            if activation:
                yield Recipe("weight-only", f"{weight.dtype} weight-only", kept, None, None)
            if fan_in and fan_in % GROUP_SIZE == 0 and not weight.group_size:
                groups = QParams(
                    "int4", "per-group", symmetric=True, group_size=GROUP_SIZE, quant_min=-8, quant_max=7
                )
                yield Recipe("int4-groups", f"int4 in groups of {GROUP_SIZE}", Scheme(groups), dynamic, None)
        if static:
            yield from self._activation_recipes(static)
        yield FLOAT_RECIPE

    def _activation_recipes(self, now: QParams) -> Iterator[Recipe]:
        def recipe(key: str, name: str, **changes: Any) -> Recipe:
            scheme = self._observed(_unscaled(now, **changes))
            return Recipe(key, name, KEEP, scheme, scheme)

        for kind in ("min-max", "histogram", "percentile"):
            if kind != now.observer:
                yield recipe(kind, f"{kind} observer", observer=kind)
        other = "affine" if now.symmetric else "symmetric"
        yield recipe(other, f"{other} activations", symmetric=not now.symmetric)
        if now.dtype != "int16":
            wide = {"dtype": "int16", "quant_min": -32767, "quant_max": 32767, "symmetric": True}
            yield recipe("int16", "int16 activations", observer="min-max", **wide)

    def _observed(self, qparams: QParams) -> Scheme:
        kinds = {"histogram": self._library.HistogramObserver, "percentile": _percentile(self._library)}
        cls = kinds.get(qparams.observer or "", self._library.MinMaxObserver)
        qscheme = torch.per_tensor_symmetric if qparams.symmetric else torch.per_tensor_affine
        if qparams.granularity == "per-channel":
            cls = self._library.PerChannelMinMaxObserver
            qscheme = torch.per_channel_symmetric if qparams.symmetric else torch.per_channel_affine
        dtype = getattr(torch, qparams.dtype.replace("int4", "int8"))
        bounds = {"quant_min": qparams.quant_min, "quant_max": qparams.quant_max}
        eps = _EPS if qparams.dtype != "int16" else 2**-20
        return Scheme(
            qparams, partial(cls, dtype=dtype, qscheme=qscheme, eps=eps, **bounds), identity=qparams
        )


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
