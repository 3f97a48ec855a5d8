"""Pairs the modules of a float model with the quantized kernels of the same names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import QuantStub
from torch.nn.utils.parametrize import type_before_parametrizations

from qdqlint.report import Layer, QParams
from qdqlint.worker.capture.constructions import Origin
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.model_pair import PassHook, Shadows, Site, Weight
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.eager import kernels
from qdqlint.worker.flows.eager.survey import Grid, Sighting, Survey
from qdqlint.worker.flows.eager.twins import Functional
from qdqlint.worker.flows.modules.pair import ModuleTreePair, Pair

_ROUNDING = ("AvgPool", "AdaptiveAvgPool", "Sigmoid", "Hardsigmoid", "Tanh", "GELU", "Upsample")
"""Modules that `convert` leaves alone, and that round their result if they get a quantized tensor."""


class SurveyedPair(ModuleTreePair):
    """Surveys further batches for as long as a quantized layer has not been reached, and updates `pairs`."""

    def __init__(
        self,
        float_model: nn.Module,
        quantized_model: nn.Module,
        pairs: list[Pair],
        survey: Survey,
        shadows: Callable[[dict[str, Any]], Shadows] = lambda custom: Shadows(),
    ) -> None:
        super().__init__(float_model, quantized_model, pairs, shadows)
        self._survey = survey
        self._surveyed = pairs

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        if any(pair.alone and pair.counterpart not in self._survey.sightings for pair in self._pairs):
            known = len(self._survey.sightings)
            self._survey.add(batch)
            if not known:
                self._surveyed[:] = _as_surveyed(self._pairs, self._survey)
                self.layers[:] = [pair.layer for pair in self._pairs]
        return super().run_float(batch, hook)


def pair_up(
    float_model: nn.Module,
    counterparts: Mapping[str, nn.Module],
    survey: Survey,
    origins: Mapping[str, Origin],
    fusions: Mapping[str, tuple[str, ...]],
) -> list[Pair]:
    """Changes `float_model`, which must be a twin. `fusions` are the ops that were fused into each module."""
    pairs: list[Pair] = []
    for name, module, counterpart in _layers(float_model, counterparts, survey):
        sighting = survey.sightings.get(counterpart, Sighting())
        origin = origins.get(f"{name}.0") or _nearest(origins, name)
        layer = Layer(
            name or type(module).__name__,
            _op(module),
            quantized=_is_quantized(module, counterpart, sighting),
            module=name,
            fused=fusions.get(name) or fused_ops(list(module.children()) * kernels.is_fused(module)),
            definition=origin.definition,
            library_definition=origin.library,
            weight_bytes=sum(stored_bytes(each, None, 0) for each in kernels.matrices(module).values()),
        )
        pair = Pair(layer, module, counterpart)
        if layer.quantized:
            if getattr(module, "inplace", False):
                module.inplace = False  # type: ignore[assignment]  # Its input is needed after the call.
            pair = dataclasses.replace(pair, alone=partial(survey.run_alone, counterpart))
            pair = _with_weight(pair, len(pairs))
        pairs.append(pair)
    return _as_surveyed(pairs, survey)


def _as_surveyed(described: Sequence[Pair], survey: Survey) -> list[Pair]:
    pairs = []
    for index, pair in enumerate(described):
        sighting = survey.sightings.get(_counterpart(pair), Sighting())
        layer = dataclasses.replace(
            pair.layer, op=sighting.method or pair.layer.op, calls=tuple(sighting.calls)
        )
        pairs.append(_with_output(dataclasses.replace(pair, layer=layer), index, sighting))
    producers: dict[Grid, Site] = {}
    for pair in pairs:
        if pair.output_site and (grid := _output_grid(pair, survey.sightings.get(_counterpart(pair)))):
            producers.setdefault(grid, pair.output_site)
    return [_with_inputs(pair, index, survey, producers) for index, pair in enumerate(pairs)]


def fused_ops(group: Sequence[nn.Module]) -> tuple[str, ...]:
    names = (type(each).__name__.lower() for each in group[1:])
    return tuple("batch_norm" if name.startswith("batchnorm") else name for name in names)


def _nearest(origins: Mapping[str, Origin], name: str) -> Origin:
    """`prepare` makes modules of its own inside an LSTM or an attention."""
    while name and name not in origins:
        name = name.rpartition(".")[0]
    return origins.get(name, Origin())


def _counterpart(pair: Pair) -> nn.Module:
    assert pair.counterpart is not None
    return pair.counterpart


def _layers(
    float_model: nn.Module, counterparts: Mapping[str, nn.Module], survey: Survey
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    inside: tuple[str, ...] = ()
    for name, module in float_model.named_modules():
        counterpart = counterparts.get(name)
        if counterpart is None or name.startswith(inside) or kernels.is_kernel(module):
            continue
        sighting = survey.sightings.get(counterpart, Sighting())
        is_whole = kernels.is_fused(module) or type(module) is nn.MultiheadAttention
        has_weight = kernels.matrices(module) and (is_whole or not any(True for _ in module.children()))
        if has_weight or _is_quantized(module, counterpart, sighting):
            inside += (f"{name}.",)
            yield name, module, counterpart


def _is_quantized(module: nn.Module, counterpart: nn.Module, sighting: Sighting) -> bool:
    if kernels.is_kernel(counterpart):
        return True
    if kernels.matrices(module):  # A mapping of the user's own, or a wrapper with stubs.
        return type_before_parametrizations(module) is not type_before_parametrizations(counterpart)
    return type(module).__name__.startswith(_ROUNDING) and sighting.output is not None


def _op(module: nn.Module) -> str:
    if isinstance(module, Functional):
        return "functional"
    if isinstance(module, QuantStub):
        return "quantize"
    bases = type(kernels.head_of(module)).__mro__
    known = (cls for cls in bases if cls is not nn.Module and getattr(nn, cls.__name__, None) is cls)
    return next(known, bases[0]).__name__.lower()


def _with_weight(pair: Pair, index: int) -> Pair:
    counterpart, matrices = _counterpart(pair), kernels.matrices(pair.reference)
    if not matrices:
        return pair
    holder = next(filter(kernels.is_kernel, reversed(list(counterpart.children()))), counterpart)
    is_known = kernels.is_kernel(counterpart)
    stored = kernels.stored_weight(counterpart if is_known else holder, list(matrices))
    if stored is None or stored[0].shape != kernels.joined(matrices).shape:
        return dataclasses.replace(pair, whole=Site(index, "output", QParams("custom")))
    dequantized, qparams = stored
    channel_dim = int(pair.layer.op.startswith("convtranspose"))
    site = Site(index, "weight", qparams, channel_dim=channel_dim)
    size = sum(stored_bytes(each, qparams, channel_dim) for each in matrices.values())
    widths = [each.shape[1] for each in matrices.values()]

    def parameters(weight: Tensor) -> dict[str, Tensor]:
        return dict(zip(matrices, (each.contiguous() for each in weight.split(widths, 1)), strict=True))

    return dataclasses.replace(
        pair,
        layer=dataclasses.replace(pair.layer, weight_qparams=qparams, weight_bytes=size),
        weight=Weight(site, partial(kernels.joined, matrices), lambda: dequantized),
        weight_parameters=parameters,
        # A recurrent kernel rounds its state at each step, which no switch outside it can do.
        whole=site if isinstance(pair.reference, kernels.RECURRENT) or not is_known else None,
    )


def _output_grid(pair: Pair, sighting: Sighting | None) -> Grid | None:
    module: Any = pair.counterpart
    if sighting and sighting.inputs:
        return sighting.output
    if kernels.has_static_output(module):
        return Grid(float(module.scale), int(module.zero_point), getattr(module, "dtype", torch.quint8))
    return None


def _channel_dim(pair: Pair) -> int:
    return -1 if pair.layer.op in ("linear", "layernorm") else 1


def _with_output(pair: Pair, index: int, sighting: Sighting) -> Pair:
    grid = _output_grid(pair, sighting)
    if grid is None or pair.whole or not pair.alone:
        return pair
    site = Site(index, "output", grid.qparams, grid.round, _channel_dim(pair))
    observed = pair.layer.output_qparams
    qparams = observed if observed and observed.observer else grid.qparams
    layer = dataclasses.replace(pair.layer, output_qparams=qparams)
    return dataclasses.replace(pair, layer=layer, output_site=site)


def _with_inputs(pair: Pair, index: int, survey: Survey, producers: dict[Grid, Site]) -> Pair:
    """A tensor that no layer has rounded is charged to its first reader."""

    def site_of(grid: Grid) -> Site:
        return producers.setdefault(grid, Site(index, "input", grid.qparams, grid.round, _channel_dim(pair)))

    layer, sighting = pair.layer, survey.sightings.get(_counterpart(pair))
    sites: list[Site | None] = []
    if kernels.is_dynamic(_counterpart(pair)):
        if not layer.weight_qparams or layer.weight_qparams.dtype != "float16":
            sites = [Site(index, "input", kernels.dynamic_input(), kernels.round_dynamically)]
    elif layer.quantized and sighting and len(sighting.inputs) == 1:
        sites = [site_of(grid) for grid in next(iter(sighting.inputs)) if grid]
    if not sites:
        return pair
    layer = dataclasses.replace(layer, input_qparams=tuple(site.qparams for site in sites if site))
    return dataclasses.replace(pair, layer=layer, input_site=sites[0], further_input_sites=tuple(sites[1:]))
