"""The library's layers: their float counterparts, and copies of them that are safe to run."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker import capture
from qdqlint.worker.capture.stand_ins import stand_in
from qdqlint.worker.flows.in_place.shared_copies import frozen_parameter
from qdqlint.worker.flows.in_place.snapshots import ModuleSnapshot, float_state

_CLASSES = ("Linear4bit", "Linear8bitLt", "Embedding4bit", "Embedding8bit")


@cache
def _library_class(cls: type) -> type | None:
    own = (each for each in cls.__mro__ if each.__module__.startswith("bitsandbytes."))
    return next((each for each in own if each.__name__ in _CLASSES), None)


def is_layer(module: nn.Module) -> bool:
    cls: type = type(module)
    return _library_class(cls) is not None


def is_packed(layer: Any) -> bool:
    return getattr(layer.weight, "quant_state", None) is not None or layer.weight.dtype == torch.int8


def is_quantized(module: Any) -> bool:
    """A layer with `has_fp16_weights` keeps its float weight, and rounds it as it runs."""
    return is_layer(module) and (is_packed(module) or getattr(module.weight, "has_fp16_weights", False))


class FloatLayer:
    """Goes ahead of the library's class. Like that, it computes in whatever dtype its input has."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if isinstance(self, nn.Embedding):
            return nn.functional.embedding(x, self.weight)
        return nn.functional.linear(x, self.weight.to(x), None if self.bias is None else self.bias.to(x))


@cache
def _float_class(cls: type) -> type:
    """A user's subclass keeps its own `forward`, whose `super()` then computes in float."""
    base = _library_class(cls)
    assert base
    unquantized = type(cls.__name__, (FloatLayer, base), {})
    return unquantized if cls is base else type(cls.__name__, (cls, unquantized), {})


def keep_float(layer: nn.Module, weight: Tensor, device: torch.device) -> None:
    """Sets aside what a layer's weight was before it was quantized on that device."""
    ModuleSnapshot(layer, by_value=True, parameters={"weight": weight.contiguous()}).keep_changes(layer)
    cls: type = type(layer)
    state = float_state(layer)
    parameters = {"weight": frozen_parameter(state.parameters["weight"].to(device))}
    added = frozenset({("__dict__", "forward")})  # That of accelerate calls the library's own.
    state = replace(state, parameters=parameters, cls=_float_class(cls), added=added)
    capture.state().remember(layer, state)


def register_stand_ins(library: Any) -> None:
    for name in _CLASSES:
        if hasattr(library.nn, name):
            stand_in.register(getattr(library.nn, name), _with_own_weight)


def _with_own_weight(layer: Any) -> nn.Module:
    """A call moves an 8-bit weight's scales, and may repack a 4-bit one. Saving unpacks that, lossily."""
    if not is_quantized(layer):
        return layer  # type: ignore[no-any-return]
    own = object.__new__(type(layer))
    weight = Tensor._make_subclass(type(layer.weight), layer.weight.data, False)
    vars(weight).update(vars(layer.weight), module=None)
    vars(own).update(vars(layer), _parameters={**layer._parameters, "weight": weight})
    if state := getattr(layer.weight, "quant_state", None):
        own.quant_state = vars(weight)["quant_state"] = copy.copy(state)
        own.support_avx512bf16_for_cpu = False  # Each copy would take the weight's memory again.
    elif hasattr(layer, "state"):
        own.state = copy.copy(layer.state)
        if weight.is_floating_point():
            own.state.reset_grads()
        elif layer.weight.CB is not None:
            own.init_8bit_state()
    return own  # type: ignore[no-any-return]
