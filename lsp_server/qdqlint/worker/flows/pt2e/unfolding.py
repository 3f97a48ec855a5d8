"""Puts the float weights back into a converted graph whose conversion we did not see."""

from __future__ import annotations

import copy
from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.graphs.graph import SwitchableGraph
from qdqlint.worker.flows.pt2e import conversion


def is_converted(model: fx.GraphModule) -> bool:
    """A graph from FX graph mode may hold the same quantize ops, but calls its modules."""
    nodes = list(model.graph.nodes)
    calls_modules = any(node.op == "call_module" and node.users for node in nodes)
    return not calls_modules and any(ops.name(node).startswith("dequantize_") for node in nodes)


def conversion_of(float_model: nn.Module, converted: fx.GraphModule, example: Batch) -> CapturedConversion:
    from torchao.quantization.pt2e.utils import _fuse_conv_bn_, _fuse_linear_bn_

    if isinstance(float_model, fx.GraphModule):
        if is_converted(float_model):
            raise ValueError(
                "prepare_pt2e has changed this float model in place; pass the one that was exported"
            )
        reference = copy.deepcopy(float_model)
    else:
        reference = torch.export.export(float_model, example.args, example.kwargs).module()
    _fuse_conv_bn_(reference)
    _fuse_linear_bn_(reference)
    weights = {key: node for key, node in _weight_arguments(reference) if node.op == "get_attr"}

    unfolded = copy.deepcopy(converted)
    for key, dequantize in _weight_arguments(unfolded):
        if ops.name(dequantize).startswith("dequantize_") and dequantize.all_input_nodes[0].op == "get_attr":
            if key not in weights:
                raise ValueError(
                    f"the float model has no {key[1]} in `{key[0]}`, so the two do not belong together"
                )
            name = str(weights[key].target)
            _requantize(unfolded, dequantize, name, reference.state_dict()[name])
    preparation = conversion.Pt2ePreparation(unfolded)
    preparation.export = Export(type(float_model).__name__, origins_of(float_model))
    return conversion.conversion_of(SwitchableGraph(unfolded, {}), preparation, converted)


def _weight_arguments(model: fx.GraphModule) -> list[tuple[tuple[str, str, int], fx.Node]]:
    """The weight of each op that has one, under the op's module, name and occurrence."""
    found = []
    counts: Counter[tuple[str, str]] = Counter()
    for node in model.graph.nodes:
        position = ops.WEIGHT_POSITION.get(ops.name(node))
        if position is not None and position < len(node.args):
            key = next((path for path, _ in reversed(ops.module_stack(node))), ""), ops.name(node)
            counts[key] += 1
            found.append(((*key, counts[key]), node.args[position]))
    return found


def _requantize(model: fx.GraphModule, dequantize: fx.Node, name: str, weight: torch.Tensor) -> None:
    # As a parameter it also replaces the float weight that some releases leave behind, unused.
    fx.graph_module._assign_attr(nn.Parameter(weight, requires_grad=False), model, name)
    target: Any = dequantize.target
    packet = getattr(getattr(torch.ops, target.namespace), ops.name(dequantize).removeprefix("de"))
    with model.graph.inserting_before(dequantize):
        arguments = (model.graph.get_attr(name), *dequantize.args[1:])
        dequantize.update_arg(0, model.graph.call_function(packet.default, arguments))
