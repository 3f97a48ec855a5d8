"""Wraps the entry points, and turns a prepare and its convert into a conversion."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

from torch import fx, nn

from qdqlint.report import ConfigSource, Conversion
from qdqlint.worker import capture
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calls import watch_calls
from qdqlint.worker.capture.constructions import tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.patching import UnsupportedVersionError, when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows import qat
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export, export_behind, record_exports
from qdqlint.worker.flows.graphs.graph import SwitchableGraph, observers_by_node
from qdqlint.worker.flows.graphs.layers import calls_by_layer, describe_layers
from qdqlint.worker.flows.graphs.pair import GraphPair, observers_by_layer
from qdqlint.worker.flows.graphs.sites import Sites
from qdqlint.worker.flows.observers import judge_calibration
from qdqlint.worker.flows.pt2e import provenance
from qdqlint.worker.flows.pt2e.candidates import build_shadows
from qdqlint.worker.flows.pt2e.overrides import Rules
from qdqlint.worker.flows.pt2e.quantizers import record_quantizers, source_of

_UNSTABLE_OUTPUTS = "Outputs whose shape depends on the data are left out of the output SQNR."
_LOST_WRITES = (
    "The model changes a tensor in place after it is quantized. The quantized model may miss that change, "
    "and no layer is charged with the error; use out-of-place ops there."
)


@dataclass(frozen=True)
class Preparation:
    export: Export
    rules: Rules
    config: ConfigSource | None = None
    folded: Collection[str] = ()
    originals: Sequence[provenance.Provenance] = ()
    calibration: BatchStore = field(default_factory=BatchStore)


_preparations: SideTable[Preparation] = SideTable(
    copied=lambda past: dataclasses.replace(past, calibration=past.calibration.snapshot())
)
_before_folding: list[Callable[[fx.GraphModule], None]] = []


def install() -> None:
    record_exports()
    when_imported("torchao.quantization.pt2e.quantizer.quantizer", record_quantizers)
    when_imported("torchao.quantization.pt2e.quantize_pt2e", _wrap_entry_points)


def _wrap_entry_points(module: ModuleType) -> None:
    wrap(module, "prepare_pt2e", _preparing)
    wrap(module, "prepare_qat_pt2e", _preparing)
    wrap(module, "convert_pt2e", _converting)
    wrap_if_present(module, "constant_fold", _folding)
    wrap_if_present(module, "_fold_quantize_into_mutable_buffers", _folding)


def _preparing(
    real: Callable[..., Any], model: fx.GraphModule, quantizer: Any, *args: Any, **kwargs: Any
) -> Any:
    listener = capture.listener()
    if not listener or not isinstance(model, fx.GraphModule):
        return real(model, quantizer, *args, **kwargs)
    listener.progress("Preparing")
    preparation = None
    with listener.guarded():
        config = source_of(quantizer, user_location())
        rules = Rules(quantizer, model)
        originals = provenance.provenance_of(model) if "arm" in rules.dialects else ()
        preparation = Preparation(export_behind(model), rules, config, _followed_by_norm(model), originals)
    with capture.paused():
        prepared = real(model, quantizer, *args, **kwargs)
    if preparation:
        with listener.guarded():
            preparation.rules.find_nodes(prepared)
        _preparations[prepared] = preparation
        watch_calls(prepared, _calibrating)
    listener.progress("Calibrating")
    return prepared


def _followed_by_norm(model: fx.GraphModule) -> set[str]:
    norms = (node for node in model.graph.nodes if ops.name(node) == "batch_norm")
    return {path for norm in norms for path, _ in ops.module_stack(norm.all_input_nodes[0])[-1:]}


def _calibrating(prepared: nn.Module, batch: Batch) -> None:
    if (preparation := _preparations.get(prepared)) and (listener := capture.listener()):
        with listener.recording():
            preparation.calibration.add(batch)


def _folding(real: Callable[..., Any], model: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    if _before_folding:
        _before_folding[-1](model)
    return real(model, *args, **kwargs)


def _converting(real: Callable[..., Any], model: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    listener = capture.listener()
    if not listener or not isinstance(model, fx.GraphModule):
        return real(model, *args, **kwargs)
    listener.progress("Converting")
    observers = observers_by_node(model)
    graphs: dict[fx.GraphModule, SwitchableGraph | None] = {}
    trained = None
    with listener.guarded():
        trained = _as_trained(model)

    def snapshot(unfolded: fx.GraphModule) -> None:
        if unfolded in graphs:  # An earlier step has begun to fold it.
            return
        graphs[unfolded] = None
        with listener.guarded():
            graphs[unfolded] = SwitchableGraph(unfolded, observers, trained is not None)

    _before_folding.append(snapshot)
    try:
        with capture.paused():
            converted = real(model, *args, **kwargs)
    finally:
        _before_folding.pop()

    captured = None
    with listener.guarded():
        if not graphs and kwargs.get("fold_quantize", args[1] if len(args) > 1 else True):
            raise UnsupportedVersionError("this torchao's convert_pt2e does not call constant_fold")
        # The bodies of loops are converted first, so the model's own graph is the last.
        graph = graphs.popitem()[1] if graphs else SwitchableGraph(converted, observers, trained is not None)
        if graph:
            preparation = _preparations.get(model) or Preparation(export_behind(model), Rules(None, model))
            captured = conversion_of(graph, preparation, converted)
    if captured:
        listener.converted(dataclasses.replace(captured, fake_quantized=trained))
    return converted


def _as_trained(prepared: fx.GraphModule) -> Callable[[Batch], Any] | None:
    if not qat.is_fake_quantized(prepared):
        return None
    twin = qat.frozen_copy(prepared)
    for node in twin.graph.nodes:
        ops.leave_training_mode(node)
    twin.recompile()
    return qat.runner(twin)


def conversion_of(graph: SwitchableGraph, preparation: Preparation, result: nn.Module) -> CapturedConversion:
    export, rules = preparation.export, preparation.rules
    computed = (node for node in graph.nodes if node not in graph.roundings and node not in graph.constants)
    provenance.restore((node for node in computed if node.op == "call_function"), preparation.originals)
    sites = Sites(graph)
    calls = calls_by_layer(sites)
    overrides, layers = rules.judge(describe_layers(graph, sites, export, preparation.folded), calls)
    models = GraphPair(graph, sites, layers, partial(build_shadows, graph, layers, calls, rules))

    seen = preparation.calibration.snapshot()
    observers: Mapping[str, list[Any]] = observers_by_layer(graph, sites)
    is_static = any(not site.qparams.dynamic for site in sites.by_node.values())
    paths = (path for node in graph.nodes for path, _ in ops.module_stack(node))
    unstable = sum(map(ops.has_data_dependent_shape, graph.output.all_input_nodes))
    run = Conversion(
        "pt2e",
        user_location(),
        model=export.root_class.rpartition(".")[2],
        layers=tuple(layers),
        modules=tuple(name for name in dict.fromkeys([*export.origins, *paths]) if name),
        tree=tree_of(export.origins),
        overrides=tuple(overrides),
        config=preparation.config,
        calibration=judge_calibration(observers, seen, is_static),
        notes=(_UNSTABLE_OUTPUTS,) * bool(unstable) + (_LOST_WRITES,) * bool(graph.overwritten),
    )
    return CapturedConversion(
        run, models, result, models.runnable, seen, [export.example] if export.example else []
    )
