"""Counts a model's packed bytes in plain torch, with no help from qdqlint.

A weight is a tensor of two or more dimensions, and counts at its nominal bits. A scale takes 4 bytes. Zero
points take the weight's bits, unless all are zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn


def packed_bytes(model: nn.Module) -> int:
    return sum(_graph_sizes(model) if isinstance(model, fx.GraphModule) else _module_sizes(model))


def _size(count: int, bits: int, zero_points: Tensor) -> int:
    stored = count + (zero_points.numel() if zero_points.any() else 0)
    return math.ceil(stored * bits / 8) + 4 * zero_points.numel()


def _graph_sizes(model: fx.GraphModule) -> Iterator[int]:
    def value_of(argument: object) -> object:
        if not isinstance(argument, fx.Node):
            return argument
        owner, _, name = argument.target.rpartition(".")
        return getattr(model.get_submodule(owner), name)

    for node in model.graph.find_nodes(op="get_attr"):
        weight = value_of(node)
        if not (node.users and isinstance(weight, Tensor) and weight.dim() > 1):
            continue
        reader = next(iter(node.users))
        if getattr(reader.target, "namespace", None) != "quantized_decomposed":
            yield weight.nbytes
            continue
        names = (each.name.removesuffix("s") for each in reader.target._schema.arguments)
        given = dict(zip(names, map(value_of, reader.args), strict=False))
        zero_points = torch.zeros_like(given["scale"]) if given["zero_point"] is None else given["zero_point"]
        bits = (given["quant_max"] - given["quant_min"]).bit_length()
        yield _size(weight.numel(), bits, torch.as_tensor(zero_points))


def _module_sizes(model: nn.Module) -> Iterator[int]:
    for weight in model.parameters():
        if hasattr(weight, "qdata"):
            bits = int(str(getattr(weight, "target_dtype", weight.qdata.dtype)).removeprefix("torch.int"))
            zero_points = torch.zeros_like(weight.scale) if weight.zero_point is None else weight.zero_point
            yield _size(weight.numel(), bits, zero_points)
        elif weight.dim() > 1:
            yield weight.nbytes
    # The modules of torch.ao keep their weights packed, and not as parameters.
    for module in model.modules():
        if callable(getattr(module, "weight", None)):
            weight = module.weight()
            if not weight.is_quantized:
                yield weight.numel() * module._packed_params.dtype.itemsize
            elif weight.qscheme() == torch.per_tensor_affine:
                yield _size(weight.numel(), 8, torch.tensor(weight.q_zero_point()))
            else:
                yield _size(weight.numel(), 8, weight.q_per_channel_zero_points())
