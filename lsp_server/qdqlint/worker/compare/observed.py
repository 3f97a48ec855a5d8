"""Shadows for the flows whose qconfigs are made of observers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qdqlint.report import Candidate, QParams
from qdqlint.report.layer import FLOAT
from qdqlint.worker.compare.devices import standard_defaults
from qdqlint.worker.compare.fake_quant import by_own_range, fake_quantize, stored_bytes
from qdqlint.worker.compare.model_pair import Call, Ladder, Quantize, Shadows, Site, Weight


@dataclass(frozen=True)
class Scheme:
    """How a candidate quantizes a tensor. Without an observer, the range is the tensor's own."""

    qparams: QParams
    observer: Callable[[], Any] | None = None
    identity: Hashable = None
    """Equal for schemes whose observers would see and do the same, so that one can serve them all."""
    is_after_relu: bool = False
    """Whether a ReLU comes first, so that negative values are neither observed nor rounded."""


KEEP = Scheme(QParams("unchanged"))
"""The tensor stays quantized as the script has it."""


@dataclass(frozen=True)
class Recipe:
    """A candidate qconfig, as a scheme for each of a layer's tensors. None leaves a tensor in float."""

    key: str
    name: str
    weight: Scheme | None = KEEP
    inputs: Scheme | None = KEEP
    output: Scheme | None = KEEP
    keeps_kernel_error: bool = field(default=False, kw_only=True)
    """Whether it keeps the error that the layer's kernel makes beyond rounding."""
    is_format: bool = field(default=False, kw_only=True)
    """Whether it is a step of the weight's ladder, which is scored for the planner and never run."""


FLOAT_RECIPE = Recipe(FLOAT, "float", None, None, None)
OBSERVER_EPS = 2**-12
"""The least scale that the observers of our candidates give."""
_UNCHANGED = Recipe("unchanged", "as it is")


class _Observed:
    """An observer, and the quantization that it arrives at."""

    @standard_defaults()
    def __init__(self, scheme: Scheme, device: torch.device) -> None:
        assert scheme.observer
        self.observer = scheme.observer().to(device)
        self._is_after_relu = scheme.is_after_relu

    @standard_defaults()
    def observe(self, x: Tensor) -> None:
        self.observer(x.relu() if self._is_after_relu else x)

    @cached_property
    @standard_defaults()
    def _qparams(self) -> tuple[Any, Any]:
        scale, zero_point = (each.float() for each in self.observer.calculate_qparams())
        return (scale.item(), zero_point.item()) if scale.numel() == 1 else (scale, zero_point)

    def __call__(self, x: Tensor) -> Tensor:
        scale, zero_point = self._qparams
        if isinstance(scale, Tensor):
            shape = [1] * x.dim()
            shape[self.observer.ch_axis] = -1
            scale, zero_point = scale.view(shape).to(x.device), zero_point.view(shape).to(x.device)
        rounded = fake_quantize(x, scale, zero_point, self.observer.quant_min, self.observer.quant_max)
        return rounded.where(x > 0, x) if self._is_after_relu else rounded


class ObserverShadows:
    """Builds the shadows of one model, which share observers wherever they watch the same tensor alike."""

    def __init__(self) -> None:
        self._shadows = Shadows()
        self._recipes: dict[int, list[Recipe]] = {}
        self._activation_schemes: dict[Hashable, Scheme] = {}
        self._observers: dict[Hashable, _Observed] = {}
        self._first_seen_at: dict[Hashable, tuple[int, int]] = {}
        self._last_weight: tuple[Hashable, Tensor] | None = None

    def add(self, layer: int, recipes: Sequence[Recipe], weight: Weight | None) -> None:
        formats = [_RecipeShadow(self, each, weight).candidate for each in recipes if each.is_format]
        if weight and formats:
            shape = weight.value().movedim(weight.site.channel_dim, 0).shape
            self._shadows.ladders[layer] = Ladder(weight, shape, formats, OBSERVER_EPS)
        self._recipes[layer] = recipes = [each for each in recipes if not each.is_format]
        self._shadows.by_layer[layer] = [_RecipeShadow(self, recipe, weight) for recipe in recipes]
        if schemes := [x for recipe in recipes for x in (recipe.inputs, recipe.output) if x and x.observer]:
            self._activation_schemes.update((_identity(each), each) for each in schemes)
            self._shadows.observe = self._observe

    def build(self) -> Shadows:
        return self._shadows

    def _observe(self, call: Call) -> None:
        seen, recipes = set(), self._recipes.get(call.layer, ())
        for slot, value in [*enumerate(call.inputs), (-1, call.output)]:
            site, place = _site(call, slot), (call.layer, slot)
            schemes = [each.output if slot < 0 else each.inputs for each in recipes]
            if site and site.shared_observer is not None:  # It counts for other layers' candidates too.
                schemes = [*schemes, *self._activation_schemes.values()]
            for scheme in schemes:
                if scheme and scheme.observer and value.numel():
                    # A tensor that several layers touch is observed by the first one only.
                    tensor = _identity(scheme), site or place
                    if tensor not in seen and self._first_seen_at.setdefault(tensor, place) == place:
                        seen.add(tensor)
                        observed = self._observed(scheme, _observer_key(scheme, call, slot), value.device)
                        observed.observe(value.float().nan_to_num(0, 0, 0))

    def _observed(self, scheme: Scheme, key: Hashable, device: torch.device) -> _Observed:
        if key not in self._observers:
            self._observers[key] = _Observed(scheme, device)
        return self._observers[key]

    def quantizer(self, scheme: Scheme | None, call: Call, slot: int) -> Quantize:
        """What `scheme` does to an input of `call`, or for slot -1 to its output."""
        site = _site(call, slot)
        if scheme is KEEP and site and site.quantize:
            return site.quantize
        if scheme is KEEP or scheme is None:
            return lambda x: x
        if scheme.observer:
            return self._observed(scheme, _observer_key(scheme, call, slot), call.output.device)
        return lambda x: by_own_range(x, scheme.qparams)

    def quantized_weight(self, scheme: Scheme | None, weight: Weight | None) -> Tensor | None:
        """None for a float weight. Neighbouring candidates often round alike, so the last result is kept."""
        if weight is None or scheme is None:
            return None
        if scheme is KEEP:
            return weight.stored()
        key = _identity(scheme), weight.site
        if not self._last_weight or self._last_weight[0] != key:
            self._last_weight = None
            self._last_weight = key, self._round(scheme, weight, key)
        return self._last_weight[1]

    def _round(self, scheme: Scheme, weight: Weight, key: Hashable) -> Tensor:
        value = weight.value()
        if scheme.observer is None:
            return by_own_range(value, scheme.qparams)
        is_new = key not in self._observers
        observed = self._observed(scheme, key, value.device)
        if is_new:
            if hasattr(observed.observer, "ch_axis"):
                observed.observer.ch_axis = weight.site.channel_dim
            observed.observe(value)
        return observed(value)


def _site(call: Call, slot: int) -> Site | None:
    return call.output_site if slot < 0 else call.input_sites[slot] if call.input_sites else None


def _identity(scheme: Scheme) -> Hashable:
    return scheme.identity or id(scheme)


def _observer_key(scheme: Scheme, call: Call, slot: int) -> Hashable:
    """Tensors that share an observer do so under any other config too, and so keep their common range."""
    site = _site(call, slot)
    if site and site.shared_observer is not None:
        return _identity(scheme), site.shared_observer
    return _identity(scheme), site or (call.layer, slot)


class _RecipeShadow:
    """One layer under one recipe. Its observers are those of the `builder`."""

    def __init__(self, builder: ObserverShadows, recipe: Recipe, weight: Weight | None) -> None:
        self._builder = builder
        self._recipe = recipe
        self._weight = weight
        weight_qparams, size = None, 0
        if weight:
            if recipe.weight:
                weight_qparams = weight.site.qparams if recipe.weight is KEEP else recipe.weight.qparams
            size = stored_bytes(weight.value(), weight_qparams, weight.site.channel_dim)
        activation = recipe.inputs
        self.candidate = Candidate(
            recipe.key,
            recipe.name,
            local_sqnr_db=0.0,
            weight=weight_qparams,
            activation=activation.qparams if activation and activation is not KEEP else None,
            changes_activations=activation is not KEEP,
            weight_bytes=size,
        )

    def run(self, call: Call) -> Tensor:
        if self._recipe is FLOAT_RECIPE:
            return call.output
        output = self._simulated(self._recipe, call)
        if self._recipe.keeps_kernel_error and call.alone:
            return output + call.alone() - self._simulated(_UNCHANGED, call)
        return output

    def _simulated(self, recipe: Recipe, call: Call) -> Tensor:
        output, quantizer = call.output, self._builder.quantizer
        if call.rerun:
            inputs = [quantizer(recipe.inputs, call, slot)(value) for slot, value in enumerate(call.inputs)]
            output = call.rerun(inputs, self._builder.quantized_weight(recipe.weight, self._weight))
        return quantizer(recipe.output, call, -1)(output)
