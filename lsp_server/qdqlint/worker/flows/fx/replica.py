"""Converts a copy of a prepared model as the script does, and notes what becomes of each observer and weight.

A prepared graph does not tell: `convert_fx` drops some observers, and leaves some observed modules in float.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_arg

from qdqlint.report import QParams
from qdqlint.worker import capture
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.flows.graphs import rounding
from qdqlint.worker.flows.graphs.rounding import Rounding
from qdqlint.worker.flows.model_copies import detached_copy
from qdqlint.worker.flows.observers import (
    describe_observer,
    dtype_name,
    over_whole_dtype,
    per_tensor_rounding,
    with_scales,
)
from qdqlint.worker.flows.wrapping import arguments_of


def observed_state(prepared: fx.GraphModule) -> Any:
    """What `prepare_fx` leaves for `convert_fx`."""
    return prepared.meta.get("_observed_graph_module_attrs")


class Replica:
    """Our own converted model, with the rounding that each observer and weight turned into.

    `convert` is the script's call, for another model. It `is_lowered` if it ends in real kernels.
    """

    def __init__(
        self, prepared: fx.GraphModule, convert: Callable[[fx.GraphModule], fx.GraphModule], is_lowered: bool
    ) -> None:
        self.is_lowered = is_lowered
        self.activations: dict[str, Rounding] = {}
        """By the name of the observer's node."""
        self.weights: dict[str, Rounding] = {}
        """By the name of the module."""
        self.qconfigs: dict[str, Any] = {}
        """By the name of the node. A mapping that is given to the conversion may have withdrawn some."""
        self.quantized_inputs = observed_state(prepared).prepare_custom_config.input_quantized_indexes
        """The positions at which the converted model takes a quantized tensor."""
        own = detached_copy(prepared)
        graph = own.graph
        for node in graph.nodes:
            node.stack_trace = node.name  # The one mark that lowering hands on to the nodes that it makes.
        capture.state().remember(graph, self)
        try:
            self.model = convert(own)
        finally:
            capture.state().forget(graph, Replica)
        for module in self.model.modules():
            module.training = False
        self.nodes = {node.stack_trace: node for node in reversed(self.model.graph.nodes)}
        """By the name of the prepared node that each comes from."""


def watch_conversion(library: ModuleType) -> None:
    wrap(library, "_replace_observer_with_quantize_dequantize_node", _replacing_observer)
    wrap(library, "_replace_observer_with_quantize_dequantize_node_decomposed", _replacing_observer)
    wrap(library, "convert_weighted_module", _converting_module)


def _replacing_observer(
    real: Callable[..., None], model: fx.GraphModule, node: Node, *args: Any, **kwargs: Any
) -> None:
    replica, before, after = capture.state().fact(node.graph, Replica), node.prev, node.next
    real(model, node, *args, **kwargs)
    if replica is None:
        return
    replica.qconfigs = arguments_of(real, model, node, *args, **kwargs)["node_name_to_qconfig"]
    if after.prev is before:
        return

    def attribute(target: str) -> Any:
        return attrgetter(target)(model)

    dequantize, observer = after.prev, attribute(str(node.target))
    quantize = dequantize.all_input_nodes[0]
    if dequantize.op == "call_function":
        found = rounding.read(quantize, dequantize, attribute, observer)
    else:
        values: Any = map_arg(quantize.args[1:], lambda each: attribute(str(each.target)))
        found = _native_rounding(quantize.target, values, observer, replica.is_lowered)
    replica.activations[node.name] = found


def _to_half(x: Tensor) -> Tensor:
    return x.half().to(x.dtype)


def _native_rounding(function: Any, values: Sequence[Any], observer: Any, is_lowered: bool) -> Rounding:
    def replay(x: Tensor) -> Tensor:
        result: Tensor = function(x.detach(), *values).dequantize()
        return result

    qparams = describe_observer(observer)
    if qparams.dtype == "float16":
        # The dynamic fp16 kernel takes its input as it is.
        is_exact, half = qparams.dynamic and is_lowered, QParams("float16", dynamic=qparams.dynamic)
        return Rounding((lambda x: x) if is_exact else _to_half, half, observer)
    qparams = qparams if qparams.dynamic else with_scales(qparams, values[0], values[1])
    if function is not torch.quantize_per_tensor:
        return Rounding(replay, qparams, observer)
    qparams = over_whole_dtype(qparams, values[-1])
    return Rounding(per_tensor_rounding(qparams), qparams, observer)


def _converting_module(
    real: Callable[..., None], node: Node, modules: dict[str, nn.Module], *args: Any, **kwargs: Any
) -> None:
    real(node, modules, *args, **kwargs)
    if replica := capture.state().fact(node.graph, Replica):
        name = str(node.target)
        module = modules[""].get_submodule(name)
        reference: Any = module[0] if isinstance(module, nn.Sequential) else module
        if hasattr(reference, "get_weight"):
            qconfig: Any = modules[name].qconfig
            replica.weights[name] = _weight_rounding(reference, qconfig.weight(), replica.is_lowered)


def _weight_rounding(reference: Any, observer: Any, is_lowered: bool) -> Rounding:
    if reference.weight_dtype == torch.float16:
        return Rounding(_to_half if is_lowered else lambda x: x, QParams("float16"), None)
    qparams = dataclasses.replace(describe_observer(observer), dtype=dtype_name(reference.weight_dtype))
    qparams = with_scales(qparams, reference.weight_scale, reference.weight_zero_point)
    return Rounding(lambda _: reference.get_weight().detach(), qparams, None)
