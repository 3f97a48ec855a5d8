"""Wraps the two functions that all of FX graph mode's entry points go through, and N-shadows."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

from torch import fx, nn

from qdqlint.worker import capture
from qdqlint.worker.capture.calls import watch_calls
from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.fx import mappings
from qdqlint.worker.flows.fx.conversion import Preparation, conversion_of
from qdqlint.worker.flows.fx.graph import observed_state
from qdqlint.worker.flows.fx.replica import watch_conversion
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.qat import detached_copy

_preparations: SideTable[Preparation] = SideTable(
    copied=lambda past: dataclasses.replace(past, calibration=past.calibration.snapshot())
)
_shadowed: SideTable[Callable[[], fx.GraphModule]] = SideTable(copied=lambda prepare: prepare)
"""For an N-shadows model, prepares its float model with the first of its mappings."""


def install() -> None:
    when_imported("torch.ao.quantization.qconfig_mapping", mappings.record_mappings)
    when_imported("torch.ao.ns.fx.qconfig_multi_mapping", mappings.record_multi_mappings)
    when_imported("torch.ao.quantization.fx.convert", watch_conversion)
    when_imported("torch.ao.quantization.quantize_fx", _wrap_entry_points)
    when_imported("torch.ao.ns._numeric_suite_fx", _wrap_numeric_suite)


def _wrap_entry_points(library: ModuleType) -> None:
    wrap(library, "_prepare_fx", _preparing)
    wrap(library, "_convert_fx", _converting)


def _wrap_numeric_suite(library: ModuleType) -> None:
    wrap_if_present(library, "prepare_n_shadows_model", _preparing_shadows)
    wrap_if_present(library, "convert_n_shadows_model", _converting_shadows)
    wrap_if_present(library, "_prepare_n_shadows_add_loggers_model", _unheard)
    wrap_if_present(library, "_n_shadows_compare_weights", _unheard)


def _unheard(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with capture.paused():
        return real(*args, **kwargs)


def _arguments(real: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(real).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _preparing(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    listener = capture.listener()
    if not listener:
        return real(*args, **kwargs)
    listener.progress("Preparing")
    prepared = _unheard(real, *args, **kwargs)
    with listener.guarded():
        given = _arguments(real, *args, **kwargs)
        preparation = _preparation_of(given["model"], given["qconfig_mapping"], given["example_inputs"])
        folded = _followed_by_norm(prepared)
        _follow(prepared, dataclasses.replace(preparation, folded=folded))
    listener.progress("Calibrating")
    return prepared


def _preparation_of(model: nn.Module, mapping: Any, example: Any) -> Preparation:
    from torch.ao.quantization import QConfigMapping

    used = user_location()
    rules = mappings.rules_of(
        QConfigMapping.from_dict(mapping) if isinstance(mapping, dict) else mapping, used
    )
    batch = Batch.of(tuple(example) if isinstance(example, list) else example)
    source = Export(type(model).__name__, origins_of(model), batch.cloned() if batch.tensors else None)
    return Preparation(source, rules, mappings.source_of(mapping, used))


def _followed_by_norm(prepared: fx.GraphModule) -> set[str]:
    """A fused batch norm is left only in the tracer's record, right after the layer that took it."""
    scopes = list(observed_state(prepared).node_name_to_scope.values())
    called = {node.target for node in prepared.graph.nodes if node.op == "call_module"}
    return {
        before
        for (before, _), (path, cls) in pairwise(scopes)
        if cls and issubclass(cls, nn.modules.batchnorm._BatchNorm) and path not in called
    }


def _follow(prepared: nn.Module, preparation: Preparation) -> None:
    _preparations[prepared] = preparation
    watch_calls(prepared, _calibrating)


def _calibrating(prepared: nn.Module, batch: Batch) -> None:
    if (preparation := _preparations.get(prepared)) and (listener := capture.listener()):
        with listener.recording():
            preparation.calibration.add(batch)


def _converting(real: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    listener = capture.listener()
    if not listener or not isinstance(model, fx.GraphModule) or observed_state(model) is None:
        return real(model, *args, **kwargs)
    listener.progress("Converting")
    twin = None
    with listener.guarded():
        twin = detached_copy(model)  # Conversion takes the prepared model apart.
    converted = _unheard(real, model, *args, **kwargs)
    captured = None
    with listener.guarded():
        if twin is not None:
            given = _arguments(real, model, *args, **kwargs)
            preparation = _preparations.get(model) or _unseen_preparation(twin)
            captured = conversion_of(
                twin,
                preparation,
                lambda other: real(other, *args, **kwargs),
                given["is_reference"],
                given["is_decomposed"],
            )
    if captured:
        listener.converted(dataclasses.replace(captured, quantized=converted))
    return converted


def _unseen_preparation(prepared: fx.GraphModule) -> Preparation:
    rules = mappings.rules_of(observed_state(prepared).qconfig_mapping, None)
    return Preparation(
        Export(origins=origins_of(prepared)), [dataclasses.replace(rule, is_default=True) for rule in rules]
    )


def _preparing_shadows(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    shadows = _unheard(real, *args, **kwargs)
    if listener := capture.listener():
        with listener.guarded():
            from torch.ao.quantization.quantize_fx import prepare_fx

            given = _arguments(real, *args, **kwargs)
            model, example = given["model"], given["example_inputs"]
            first = given["qconfig_multi_mapping"].qconfig_mappings_list[0]
            if not given["custom_prepare_fn"] and not given["custom_tracer"]:
                twin = copy.deepcopy(model)
                _shadowed[shadows] = lambda: prepare_fx(
                    copy.deepcopy(twin), first, example, backend_config=given["backend_config"]
                )
                _follow(shadows, dataclasses.replace(_preparation_of(model, first, example), config=None))
    return shadows


def _converting_shadows(real: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The numeric suite converts each subgraph on its own. We report the whole model, once."""
    converted = _unheard(real, model, *args, **kwargs)
    listener, prepare, preparation = capture.listener(), _shadowed.get(model), _preparations.get(model)
    if not (listener and prepare and preparation):
        return converted
    captured = None
    with listener.guarded():
        from torch.ao.quantization.quantize_fx import convert_fx

        prepared = prepare()
        for batch in map(Batch.cloned, preparation.calibration):
            prepared(*batch.args, **batch.kwargs)
        captured = conversion_of(prepared, preparation, convert_fx, is_reference=False, is_decomposed=False)
    if captured:
        listener.converted(dataclasses.replace(captured, quantized=converted))
    return converted
