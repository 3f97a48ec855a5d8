"""Reads one quantize-dequantize pair of a converted graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from qdqlint.report import QParams
from qdqlint.worker.compare.fake_quant import fake_quantize
from qdqlint.worker.compare.model_pair import Quantize
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.observers import describe_observer, dtype_name, per_tensor_rounding, with_scales


@dataclass(frozen=True, eq=False)
class Rounding:
    """What one quantize-dequantize pair does to its tensor."""

    quantize: Quantize
    qparams: QParams
    observer: Any
    """The one that chose the scale, where it is known."""

    def has_the_grid_of(self, other: Rounding) -> bool:
        own, others = (dataclasses.replace(each.qparams, observer=None) for each in (self, other))
        return own.real_range is not None and own == others


def quantize_node(dequantize: Node) -> Node | None:
    """The first half of the pair that this node ends, if it ends one."""
    source = dequantize.args[0] if dequantize.args else None
    if not isinstance(source, Node):
        return None
    kind, before = ops.name(dequantize), ops.name(source)
    if kind.startswith("dequantize_") and before.startswith("quantize_"):
        return source
    is_cast = kind == before == "convert_element_type" and source.args[1] in (torch.float16, torch.bfloat16)
    return source if is_cast else None


def read(quantize: Node, dequantize: Node, attribute: Callable[[str], Any], observer: Any) -> Rounding:
    source = quantize.args[0]
    steps: list[Node] = []
    constants: dict[Node, Any] = {}

    def collect(node: Node) -> None:
        if node.op == "get_attr" and node is not source:
            constants[node] = attribute(str(node.target))
        elif node is not source and node not in steps:
            for parent in node.all_input_nodes:
                collect(parent)
            steps.append(node)

    collect(dequantize)
    # The script goes on to change its graph, so the calls are copied out of it.
    calls: list[tuple[Node, Any, Any, Any]] = [(node, node.target, node.args, node.kwargs) for node in steps]

    def replay(x: Tensor) -> Tensor:
        values: dict[Any, Any] = {**constants, source: x}
        for node, target, args, kwargs in calls:
            values[node] = target(*map_arg(args, values.__getitem__), **map_arg(kwargs, values.__getitem__))
        result: Tensor = values[dequantize]
        return result

    qparams = _qparams(quantize, constants, observer)
    is_per_tensor = qparams.real_range and qparams.scale and math.isfinite(qparams.scale)
    quick = per_tensor_rounding(qparams) if is_per_tensor else _per_channel(quantize, constants, qparams)
    return Rounding(quick if quick and "out_dtype" not in dequantize.kwargs else replay, qparams, observer)


def _per_channel(quantize: Node, constants: dict[Node, Any], qparams: QParams) -> Quantize | None:
    """To the bit as torch's reference ops, which take three times as long for their temporaries."""
    if ops.name(quantize) != "quantize_per_channel":
        return None
    scales, zero_points = (constants.get(ops.argument(quantize, x)) for x in ("scales", "zero_points"))
    if not (isinstance(scales, Tensor) and isinstance(zero_points, Tensor)) or zero_points.any():
        return None
    if scales.dtype != torch.float32 or not scales.isfinite().all():
        return None
    axis = ops.argument(quantize, "axis")

    def rounded(x: Tensor) -> Tensor:
        by_channel = scales.view([-1 if dim == axis % x.dim() else 1 for dim in range(x.dim())])
        return fake_quantize(x.float(), by_channel, 0, qparams.quant_min or 0, qparams.quant_max or 0)

    return rounded


def _qparams(quantize: Node, constants: dict[Node, Any], observer: Any) -> QParams:
    def value(*names: str) -> Any:
        found = ops.argument(quantize, *names)
        return constants.get(found) if isinstance(found, Node) else found

    kind, scale = ops.name(quantize), value("scale", "scales")
    described = describe_observer(observer) if observer is not None else QParams("")
    qparams = dataclasses.replace(
        described,
        dtype=dtype_name(value("dtype", "output_dtype")),
        dynamic=scale is None and kind != "convert_element_type",
        quant_min=value("quant_min"),
        quant_max=value("quant_max"),
    )
    if kind in ("quantize_per_channel", "quantize_per_token"):
        qparams = dataclasses.replace(qparams, granularity="per-token" if "token" in kind else "per-channel")
    elif kind == "quantize_affine":
        qparams = _in_blocks(qparams, value("block_size"), quantize.all_input_nodes[0].meta.get("val"))
    low, high = qparams.quant_min, qparams.quant_max
    if low is not None and high is not None and high - low < 16:
        qparams = dataclasses.replace(qparams, dtype="int4")
    return qparams if scale is None else with_scales(qparams, scale, value("zero_point", "zero_points"))


def _in_blocks(qparams: QParams, block: list[int], tensor: Tensor | None) -> QParams:
    if tensor is None or tuple(block) == tuple(tensor.shape):
        return qparams
    if block[-1] < tensor.shape[-1]:
        return dataclasses.replace(qparams, granularity="per-group", group_size=block[-1])
    return dataclasses.replace(qparams, granularity="per-token" if qparams.dynamic else "per-channel")
