"""Turns a prepared model and the script's way to convert it into a conversion."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from torch import fx, nn

from qdqlint.report import ConfigSource, Conversion, Layer
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.constructions import tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows import qat
from qdqlint.worker.flows.fx.candidates import Candidates
from qdqlint.worker.flows.fx.graph import TracedGraph, observed_state
from qdqlint.worker.flows.fx.mappings import Rule
from qdqlint.worker.flows.fx.overrides import Judge, addresses_of
from qdqlint.worker.flows.fx.pair import KernelPair
from qdqlint.worker.flows.fx.replica import Replica
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.graphs.layers import calls_by_layer, describe_layers
from qdqlint.worker.flows.graphs.pair import observers_by_layer
from qdqlint.worker.flows.graphs.sites import Sites
from qdqlint.worker.flows.observers import judge_calibration

_QUANTIZED_INPUTS = (
    "The model takes quantized inputs. Float batches are quantized to their own range for it, "
    "and no layer is charged with that error."
)
_HIDDEN = "No layer is charged with the error that is made inside {}, though the output SQNR includes it."


@dataclass(frozen=True)
class Preparation:
    source: Export
    """The float model, as it was before it was traced."""
    rules: Sequence[Rule]
    config: ConfigSource | None = None
    folded: Collection[str] = ()
    calibration: BatchStore = field(default_factory=BatchStore)


def conversion_of(
    prepared: fx.GraphModule,
    preparation: Preparation,
    convert: Callable[[fx.GraphModule], fx.GraphModule],
    is_reference: bool,
    is_decomposed: bool,
) -> CapturedConversion:
    """Leaves `prepared` as it is. The result is our own replica of the converted model."""
    state, source = observed_state(prepared), preparation.source
    seen = preparation.calibration.snapshot()
    examples = [source.example] if source.example else []
    replica = Replica(prepared, convert, is_lowered=not is_reference)
    reference = qat.without_fake_quantization(prepared)
    observed_state(reference).node_name_to_qconfig = state.node_name_to_qconfig | replica.qconfigs
    graph = TracedGraph(reference, replica, [*islice(seen, 1), *examples])

    sites = Sites(graph)
    calls = calls_by_layer(sites)
    described = describe_layers(graph, sites, source, preparation.folded)
    judge = Judge(preparation.rules, graph, addresses_of(reference))
    overrides, layers = judge.judge([_look_inside(layer, replica.model) for layer in described], calls)
    shadows = partial(Candidates(graph, judge, state.is_qat, is_decomposed).shadows, layers, calls)
    quantized_inputs = state.prepare_custom_config.input_quantized_indexes
    models = KernelPair(graph, sites, layers, shadows, replica, quantized_inputs)

    is_static = any(site.qparams.scale is not None for site in sites.by_node.values())
    hidden = [layer.fqn for layer in layers if layer.obstacle == "opaque" and layer.quantized]
    run = Conversion(
        "fx",
        user_location(),
        model=source.root_class,
        layers=tuple(layers),
        modules=tuple(name for name in source.origins if name),
        tree=tree_of(source.origins),
        overrides=tuple(overrides),
        config=preparation.config,
        calibration=judge_calibration(observers_by_layer(graph, sites), seen, is_static),
        notes=(_QUANTIZED_INPUTS,) * bool(quantized_inputs) + tuple(map(_HIDDEN.format, hidden)),
    )
    trained = qat.runner(qat.frozen_copy(prepared)) if qat.is_fake_quantized(prepared) else None
    return CapturedConversion(
        run, models, replica.model, models.runnable, seen, examples, fake_quantized=trained
    )


def _look_inside(layer: Layer, converted: nn.Module) -> Layer:
    """An opaque module is quantized if it holds quantized modules, whatever happens around it."""
    if layer.obstacle != "opaque" or layer.functional:
        return layer
    module: Any = dict(converted.named_modules()).get(layer.fqn, nn.Module())
    is_quantized = any(".quantized." in type(each).__module__ for each in module.modules())
    return dataclasses.replace(layer, quantized=layer.quantized or is_quantized)
