"""Wraps the entry points, and copies the graph in the middle of `convert_pt2e`, before it is folded."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import fx

from qdqlint.report.repairs import REPAIRS
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.calibration import calibration_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.patching import UnsupportedVersionError, wrap_if_present
from qdqlint.worker.capture.replaced_tensors import float_tensors, forget_replaced
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.config_history import with_late_config
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import SwitchableGraph, observers_by_node
from qdqlint.worker.flows.model_copies import call_model, frozen_copy, is_fake_quantized
from qdqlint.worker.flows.pt2e.conversion import Pt2ePreparation, conversion_of
from qdqlint.worker.flows.wrapping import attempt, begin_calibration, call_paused, converting, with_repairs


class _BeforeFolding(list[Callable[[fx.GraphModule], None]]):
    """A callback for each `convert_pt2e` that is in progress."""


def wrap_entry_points(library: ModuleType) -> None:
    capture.wrap_in_run(library, "prepare_pt2e", _preparing)
    capture.wrap_in_run(library, "prepare_qat_pt2e", _preparing)
    capture.wrap_in_run(library, "convert_pt2e", _converting)
    wrap_if_present(library, "constant_fold", _folding)
    wrap_if_present(library, "_fold_quantize_into_mutable_buffers", _folding)


def _preparing(run: Listener, real: Any, model: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(model, fx.GraphModule):
        return real(model, quantizer, *args, **kwargs)
    run.progress("Preparing")
    preparation = attempt(run, Pt2ePreparation, model, quantizer)
    prepared = call_paused(real, model, quantizer, *args, **kwargs)
    if preparation:
        attempt(run, preparation.overrides.find_nodes, prepared)
    begin_calibration(run, prepared, preparation)
    return prepared


def _folding(real: Callable[..., Any], model: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    if callbacks := capture.state().part(_BeforeFolding):
        callbacks[-1](model)
    return real(model, *args, **kwargs)


def _converting(run: Listener, real: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(model, fx.GraphModule):
        return real(model, *args, **kwargs)
    observers, trained = observers_by_node(model), attempt(run, _as_trained, model)
    floats = attempt(run, float_tensors, model) or {}
    forget_replaced(model)  # It is converted in place.
    graphs: dict[fx.GraphModule, SwitchableGraph | None] = {}

    def copy_unfolded(unfolded: fx.GraphModule) -> None:
        if unfolded not in graphs:  # Else an earlier step has begun to fold it.
            graphs[unfolded] = attempt(run, SwitchableGraph, unfolded, observers, trained is not None)

    def convert() -> Any:
        (callbacks := capture.state().part(_BeforeFolding)).append(copy_unfolded)
        try:
            return real(model, *args, **kwargs)
        finally:
            callbacks.pop()

    def describe(converted: Any) -> CapturedConversion | None:
        if not graphs and kwargs.get("fold_quantize", args[1] if len(args) > 1 else True):
            raise UnsupportedVersionError("this torchao's convert_pt2e does not call constant_fold")
        # The bodies of loops are converted first, so the model's own graph is the last.
        graph = graphs.popitem()[1] if graphs else SwitchableGraph(converted, observers, trained is not None)
        if graph:
            graph.restore_floats(floats)
        preparation = capture.state().fact(model, Pt2ePreparation) or Pt2ePreparation(model)
        captured = graph and conversion_of(graph, preparation, converted, calibration_of(model))
        captured = captured and with_late_config(captured, preparation.history)
        return dataclasses.replace(captured, fake_quantized=trained) if captured else None

    return converting(run, partial(with_repairs, describe, model, REPAIRS), convert)


def _as_trained(prepared: fx.GraphModule) -> Callable[[Batch], Any] | None:
    if not is_fake_quantized(prepared):
        return None
    trained = frozen_copy(prepared)
    for node in trained.graph.nodes:
        ops.leave_training_mode(node)
    trained.recompile()
    return partial(call_model, trained)
