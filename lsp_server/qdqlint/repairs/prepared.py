"""Repairs a model between its calibration and `convert`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from qdqlint.repairs.batches import Call, as_calls, repeat_first_rows, stop_recording
from qdqlint.repairs.graph_layers import (
    GraphLayer,
    attribute_at,
    graph_layers,
    observer_at,
    replace_attribute,
    unshared_module,
)
from qdqlint.repairs.graph_moments import center_products, layer_moments
from qdqlint.repairs.graph_walk import GraphWalk, graph_of
from qdqlint.repairs.grid import Grid
from qdqlint.repairs.layer_fit import LayerFit, LayerRepair, correct_bias
from qdqlint.repairs.observers import (
    Observer,
    integer_range,
    observers_of,
    observers_replaced,
    pin_observer,
    rounders_of,
)

GraphRepair = Callable[[Any, list[Call]], None]


def repair_prepared(
    prepared: nn.Module,
    inputs: Iterable[Any],
    *,
    first: Sequence[GraphRepair] = (),
    each_layer: Sequence[LayerRepair] = (),
    rows: int | None = None,
) -> None:
    """Repairs a calibrated model in place. With `rows`, it uses only the first rows of each batch.

    It takes a model from `prepare_pt2e`, from `prepare_fx`, or from eager `prepare` if torch.fx can trace it.
    It refuses QAT. `each_layer` serves linear layers and convolutions with integer weights. Under FX and
    eager these must be torch's own modules, alone or fused with a ReLU. It leaves alone a transposed
    convolution, and a layer that is called twice or shares its weight, its bias or its weight's observer.
    """
    stop_recording(prepared)
    if any(hasattr(each, "fake_quant_enabled") for each in observers_of(prepared)):
        raise ValueError("repairs need a model with observers, and this one is prepared for QAT")
    calls = as_calls(inputs)
    if rows is not None:  # An exported graph may take no other batch size.
        calls = [repeat_first_rows(call, rows) for call in calls]
    for repair in first:
        repair(prepared, calls)
    if each_layer:
        _repair_graph_layers(prepared, calls, each_layer)


def _repair_graph_layers(prepared: nn.Module, calls: list[Call], repairs: Sequence[LayerRepair]) -> None:
    """Walks the float and the quantized model side by side, so each layer is fed by the repaired ones."""
    graph, rounders = graph_of(prepared), rounders_of(prepared)
    layers = graph_layers(prepared, graph)
    observed = Counter(observer_at(prepared, node) for node in graph.nodes)
    floats, quantized = GraphWalk(prepared, graph, calls), GraphWalk(prepared, graph, calls)
    is_rounding = False

    def forward(observer: Observer, values: Tensor) -> Tensor:
        return rounders[observer](values) if is_rounding else values

    with observers_replaced(prepared, {each: partial(forward, each) for each in rounders}):
        for node in graph.nodes:
            fit, layer = None, layers.get(node)
            if layer and observed[layer.observer] <= 1:
                fit = _graph_layer_fit(prepared, layer, floats, quantized)
            is_rounding = False
            floats.run(node)
            if layer and fit:
                if fit.bias is not None and correct_bias in repairs:
                    center_products(fit.moments)
                for repair in repairs:
                    repair(fit)
                _write_graph_layer(prepared, layer, fit, quantized)
            is_rounding = True
            quantized.run(node)


def _graph_layer_fit(
    prepared: nn.Module, layer: GraphLayer, floats: GraphWalk, quantized: GraphWalk
) -> LayerFit | None:
    weight = attribute_at(prepared, layer.weight_name)
    if layer.observer is None or (grid := _observed_grid(layer.observer, weight)) is None:
        return None
    bias = attribute_at(prepared, layer.bias_name).to(torch.float32, copy=True) if layer.bias_name else None
    moments = layer_moments(prepared, layer, floats, quantized)
    return LayerFit(weight.flatten(1).to(torch.float32, copy=True), bias, grid, moments)


def _observed_grid(observer: Observer, weight: Tensor) -> Grid | None:
    """None unless the weight becomes integers, with scales for the tensor, for rows or for parts of rows."""
    dtype = getattr(observer, "target_dtype", None) or observer.dtype
    if getattr(dtype, "is_floating_point", False) or getattr(observer, "is_dynamic", False):
        return None
    observer(weight)
    scale, zero_point = observer.calculate_qparams()
    if blocks := getattr(observer, "block_size", None):
        is_by_rows = blocks[0] == 1 and tuple(blocks[2:]) == weight.shape[2:]
    else:
        is_by_rows = getattr(observer, "ch_axis", 0) % weight.ndim == 0
    is_per_tensor = scale.numel() == 1
    if not (is_per_tensor or is_by_rows):
        return None
    scale, zero_point = (
        each.to(weight.device)
        .float()
        .reshape(1 if is_per_tensor else len(weight), -1)
        .expand(len(weight), -1)
        for each in (scale, zero_point)
    )
    scheme = str(getattr(observer, "mapping_type", None) or observer.qscheme).lower()
    is_symmetric = "symmetric" in scheme and "asymmetric" not in scheme
    return Grid(scale.clone(), zero_point.clone(), *integer_range(observer), is_per_tensor, is_symmetric)


def _write_graph_layer(prepared: nn.Module, layer: GraphLayer, fit: LayerFit, quantized: GraphWalk) -> None:
    observer: Observer = layer.observer
    scale, zero_point = (
        new.flatten()[: old.numel()].reshape(old.shape).to(old, copy=True)
        for new, old in zip((fit.grid.scale, fit.grid.zero_point), observer.calculate_qparams(), strict=True)
    )
    pin_observer(observer, scale, zero_point)
    replace_attribute(prepared, layer.weight_name, fit.grid.nearest(fit.weight))
    if layer.bias_name and fit.bias is not None:
        replace_attribute(prepared, layer.bias_name, fit.bias)
    if layer.node.op == "call_module":
        for module in {str(layer.node.target), layer.weight_name.removesuffix(".weight")}:
            owner = unshared_module(prepared, module.split("."))
            if qconfig := getattr(owner, "qconfig", None):
                owner.qconfig = qconfig._replace(weight=partial(copy.deepcopy, observer))
        return
    for node in layer.node.all_input_nodes:
        if node is not layer.input:
            _refresh_parameter(prepared, node, observer, quantized)


def _refresh_parameter(prepared: nn.Module, node: fx.Node, pinned: Observer, quantized: GraphWalk) -> None:
    observer = observer_at(prepared, node)
    values = attribute_at(prepared, (node.all_input_nodes[0] if observer else node).target)
    if observer and observer is not pinned:
        type(observer).forward(observer, values)
    quantized.put(node, values)
