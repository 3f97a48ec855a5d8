"""Turns a prepared model and the script's way to convert it into a conversion."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from torch import fx, nn

from qdqlint.report import ConfigSource, Layer
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.replaced_tensors import unrepaired
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.flows.config_history import ConfigHistory, RecordedOverride, with_late_config
from qdqlint.worker.flows.fx.candidates import recipes_for
from qdqlint.worker.flows.fx.graph import TracedGraph
from qdqlint.worker.flows.fx.overrides import MappingOverrides
from qdqlint.worker.flows.fx.pair import KernelPair
from qdqlint.worker.flows.fx.recurrent import RecurrentLayer
from qdqlint.worker.flows.fx.replica import Replica, observed_state
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.graphs.layers import describe_layers
from qdqlint.worker.flows.graphs.sites import Sites
from qdqlint.worker.flows.model_copies import call_model, frozen_copy, is_fake_quantized

_QUANTIZED_INPUTS = (
    "The model takes quantized inputs. Float batches are quantized to their own range for it, "
    "and no layer is charged with that error."
)
_HIDDEN = "No layer is charged with the error that is made inside {}, though the output SQNR includes it."


@dataclass(frozen=True)
class FxPreparation:
    """What is known of a model only before it is traced. It is the run's fact about the prepared one."""

    source: Export
    overrides: Sequence[RecordedOverride]
    config: ConfigSource | None = None
    folded: Collection[str] = ()
    history: ConfigHistory = field(default_factory=ConfigHistory)


def conversion_of(
    prepared: fx.GraphModule,
    preparation: FxPreparation,
    batches: BatchStore,
    convert: Callable[[fx.GraphModule], fx.GraphModule],
    converted: nn.Module,
    is_reference: bool = False,
    is_decomposed: bool = False,
) -> CapturedConversion:
    """`convert` is the script's call that made `converted`. It is repeated on a copy of `prepared`."""
    state, source = observed_state(prepared), preparation.source
    replica = Replica(prepared, convert, is_lowered=not is_reference)
    with unrepaired(prepared):
        reference = frozen_copy(prepared, fake_quantizes=False)
    observed_state(reference).node_name_to_qconfig = state.node_name_to_qconfig | replica.qconfigs
    graph = TracedGraph(reference, replica, [*islice(batches, 1), *filter(None, [source.example])])

    sites, mapping = Sites(graph), MappingOverrides(preparation.overrides, graph, reference)
    described = describe_layers(sites, source, preparation.folded)
    described, recurrent = _look_inside(described, reference, replica.model)
    overrides, layers = mapping.resolve(described, sites.calls)
    with_calls = list(zip(layers, sites.calls, strict=True))
    candidates = partial(recipes_for, mapping, with_calls, state.is_qat, is_decomposed)
    hidden = [layer.fqn for layer in layers if layer.obstacle == "opaque" and layer.quantized]
    captured = KernelPair(sites, layers, candidates, recurrent).captured(
        converted,
        source,
        batches,
        is_static=any(site.qparams.scale is not None for site in sites.by_node.values()),
        flow="fx",
        modules=tuple(name for name in source.origins if name),
        overrides=overrides,
        config=preparation.config,
        notes=(_QUANTIZED_INPUTS,) * bool(replica.quantized_inputs) + tuple(map(_HIDDEN.format, hidden)),
    )
    trained = partial(call_model, frozen_copy(prepared)) if is_fake_quantized(prepared) else None
    return with_late_config(dataclasses.replace(captured, fake_quantized=trained), preparation.history)


def _look_inside(
    layers: Sequence[Layer], prepared: nn.Module, converted: nn.Module
) -> tuple[list[Layer], dict[int, RecurrentLayer]]:
    """An opaque module is quantized if it holds quantized modules, whatever happens around it."""
    originals, counterparts = (dict(each.named_modules()) for each in (prepared, converted))
    described, recurrent = list(layers), {}
    for index, layer in enumerate(layers):
        if layer.obstacle != "opaque" or layer.functional or layer.fqn not in originals:
            continue
        original, module = originals[layer.fqn], counterparts.get(layer.fqn, nn.Module())
        if found := RecurrentLayer.of(index, original, module):
            recurrent[index], qparams = found, found.weight.site.qparams
            known: Any = {
                "weight_qparams": qparams,
                "weight_bytes": stored_bytes(found.weight.value(), qparams, 0),
            }
            described[index] = dataclasses.replace(layer, quantized=True, obstacle=None, **known)
        elif any(".quantized." in type(each).__module__ for each in module.modules()):
            described[index] = dataclasses.replace(layer, quantized=True)
        else:
            size = sum(stored_bytes(each, None, 0) for each in module.parameters() if each.dim() > 1)
            described[index] = dataclasses.replace(layer, weight_bytes=size)
    return described, recurrent
