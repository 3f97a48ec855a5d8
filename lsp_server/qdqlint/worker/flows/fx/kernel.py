"""Runs one node of a lowered model on float inputs, so that a layer's error is that of its real kernel."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from qdqlint.report import QParams
from qdqlint.worker.compare.tensors import as_float
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.native.kernels import kernel_input
from qdqlint.worker.flows.native.layouts import with_channels_last

_QUANTIZED_DTYPES = {"uint8": torch.quint8, "int8": torch.qint8}
_CONVERSIONS = ("dequantize", torch.quantize_per_tensor)


@dataclass(frozen=True)
class Kernel:
    """`inputs` are the node's operands that are no constants, each with the way in which it is rounded."""

    model: fx.GraphModule
    node: Node
    inputs: Mapping[Node, QParams]

    @staticmethod
    def of(group: OpGroup, node: Node, model: fx.GraphModule) -> Kernel | None:
        """None unless `node` alone computes the whole group, on integers."""
        first, *others = node.all_input_nodes or [node]
        operands = [first, *(each for each in others if each.op != "get_attr")]
        if len(operands) != len(group.input_sites) or not all(group.input_sites):
            return None
        inputs = {x: site.qparams for x, site in zip(operands, group.input_sites, strict=True) if site}
        kernel = Kernel(model, node, inputs)
        return kernel if (kernel._is_quantized_op if group.weight else kernel._gets_integers(group)) else None

    def run(self, values: Sequence[Tensor], channels_last: Container[Node]) -> Tensor:
        """`channels_last` has the nodes whose values lie so in the lowered model."""
        given = {
            node: _quantized(x, grid) for (node, grid), x in zip(self.inputs.items(), values, strict=True)
        }
        given |= {node: with_channels_last(x) for node, x in given.items() if node in channels_last}

        def value(operand: Node) -> Any:
            return given[operand] if operand in given else attrgetter(str(operand.target))(self.model)

        args: Any = map_arg(self.node.args, value)
        return as_float(self._op(*args, **map_arg(self.node.kwargs, value)))

    @property
    def _op(self) -> Any:
        target = self.node.target
        if self.node.op == "call_module":
            return self.model.get_submodule(str(target))
        return getattr(Tensor, target, None) if isinstance(target, str) else target

    @property
    def _is_quantized_op(self) -> bool:
        if self.node.op != "call_module":
            return str(self.node.target).startswith("quantized.")
        home = type(self._op).__module__
        return ".quantized." in home and ".reference." not in home

    def _gets_integers(self, group: OpGroup) -> bool:
        """Lowering leaves a `dequantize` ahead of each op that it has no kernel for."""
        is_whole = len(group.nodes) == 1 or len(self.inputs) > 1  # A ReLU that is not fused has one input.
        if group.weight_node or group.obstacle or not is_whole or self.node.target in _CONVERSIONS:
            return False
        return all(x.target != "dequantize" and grid.scale is not None for x, grid in self.inputs.items())


def _quantized(x: Tensor, grid: QParams) -> Tensor:
    """A dynamic kernel takes floats."""
    x = kernel_input(x)
    if grid.scale is None or grid.zero_point is None:
        return x
    return torch.quantize_per_tensor(x, grid.scale, grid.zero_point, _QUANTIZED_DTYPES[grid.dtype])
