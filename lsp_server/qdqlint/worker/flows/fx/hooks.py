"""Wraps the two functions that all of FX graph mode's entry points go through, and N-shadows."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

from torch import fx, nn

from qdqlint.report.repairs import REPAIRS
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.calibration import calibration_without_autocast
from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.patching import wrap_if_present
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows import wrapping
from qdqlint.worker.flows.config_history import ConfigHistory, history_of
from qdqlint.worker.flows.fx import mappings
from qdqlint.worker.flows.fx.conversion import FxPreparation, conversion_of
from qdqlint.worker.flows.fx.replica import observed_state
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.model_copies import detached_copy
from qdqlint.worker.flows.wrapping import arguments_of, attempt, call_paused


@dataclass(frozen=True)
class _NShadows:
    """The run's fact about an N-shadows model."""

    preparation: FxPreparation
    prepare: Callable[[], fx.GraphModule]
    """Prepares its float model with the first of its mappings."""


def wrap_entry_points(library: ModuleType) -> None:
    capture.wrap_in_run(library, "_prepare_fx", _preparing)
    capture.wrap_in_run(library, "_convert_fx", _converting)


def wrap_numeric_suite(library: ModuleType) -> None:
    wrapping.wrap_optional(library, "prepare_n_shadows_model", _preparing_shadows)
    wrapping.wrap_optional(library, "convert_n_shadows_model", _converting_shadows)
    wrap_if_present(library, "_prepare_n_shadows_add_loggers_model", call_paused)
    wrap_if_present(library, "_n_shadows_compare_weights", call_paused)


def _preparing(run: Listener, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def read() -> FxPreparation:
        given = arguments_of(real, *args, **kwargs)
        preparation = _preparation_of(given["model"], given["qconfig_mapping"], given["example_inputs"])
        return replace(preparation, folded=_followed_by_norm(prepared))

    run.progress("Preparing")
    prepared = call_paused(real, *args, **kwargs)
    wrapping.begin_calibration(run, prepared, attempt(run, read))
    return prepared


def _preparation_of(model: nn.Module, mapping: Any, example: Any) -> FxPreparation:
    batch = Batch.of(tuple(example) if isinstance(example, list) else example)
    source = Export(type(model).__name__, origins_of(model), batch.cloned() if batch.tensors else None)
    return FxPreparation(source, *mappings.read(mapping, user_location()), history=history_of(mapping))


def _followed_by_norm(prepared: fx.GraphModule) -> set[str]:
    """A fused batch norm is left only in the tracer's record, right after the layer that took it."""
    scopes = list(observed_state(prepared).node_name_to_scope.values())
    called = {node.target for node in prepared.graph.nodes if node.op == "call_module"}
    return {
        before
        for (before, _), (path, cls) in pairwise(scopes)
        if cls and issubclass(cls, nn.modules.batchnorm._BatchNorm) and path not in called
    }


def _converting(run: Listener, real: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(model, fx.GraphModule) or observed_state(model) is None:
        return real(model, *args, **kwargs)

    def convert(prepared: fx.GraphModule) -> Any:
        return real(prepared, *args, **kwargs)

    def begin() -> wrapping.Describe:
        prepared, given = detached_copy(model), arguments_of(real, model, *args, **kwargs)
        preparation = capture.state().fact(model, FxPreparation) or _unseen_preparation(prepared)
        if given["qconfig_mapping"] is not None:  # The conversion reads a mapping too, so none is too late.
            preparation = replace(preparation, history=ConfigHistory())
        kind = {name: given[name] for name in ("is_reference", "is_decomposed")}
        describe = partial(
            conversion_of, prepared, preparation, calibration_without_autocast(model), convert, **kind
        )
        return wrapping.with_repairs(describe, model, REPAIRS)

    return wrapping.converting(run, begin, partial(convert, model))


def _unseen_preparation(prepared: fx.GraphModule) -> FxPreparation:
    found = mappings.overrides_of(observed_state(prepared).qconfig_mapping, None)
    overrides = [replace(each, is_default=True) for each in found]
    return FxPreparation(Export(origins=origins_of(prepared)), overrides)


def _preparing_shadows(run: Listener, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def read() -> _NShadows | None:
        from torch.ao.quantization.quantize_fx import prepare_fx

        given = arguments_of(real, *args, **kwargs)
        if given["custom_prepare_fn"] or given["custom_tracer"]:
            return None
        kept, example = copy.deepcopy(given["model"]), given["example_inputs"]
        first, backend = given["qconfig_multi_mapping"].qconfig_mappings_list[0], given["backend_config"]
        return _NShadows(
            replace(_preparation_of(given["model"], first, example), config=None),
            lambda: prepare_fx(copy.deepcopy(kept), first, example, backend_config=backend),
        )

    shadows = call_paused(real, *args, **kwargs)
    wrapping.begin_calibration(run, shadows, attempt(run, read))
    return shadows


def _converting_shadows(run: Listener, real: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The numeric suite converts each subgraph on its own. We report the whole model, once."""

    def describe(converted: nn.Module) -> CapturedConversion | None:
        from torch.ao.quantization.quantize_fx import convert_fx

        if not (shadows := capture.state().fact(model, _NShadows)):
            return None
        prepared, batches = shadows.prepare(), calibration_without_autocast(model)
        for batch in map(Batch.cloned, batches):
            prepared(*batch.args, **batch.kwargs)
        return conversion_of(prepared, shadows.preparation, batches, convert_fx, converted)

    return wrapping.converting(run, lambda: describe, partial(real, model, *args, **kwargs))
