"""What a node is and where it comes from, in the ATen and the edge dialect alike."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

Lineage = tuple[str, ...]
"""A node's names in the graphs before its own, oldest first. What is made from it starts with the same."""


def operator_name(node: Node) -> str:
    if node.op != "call_function":
        return ""
    is_aten = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target) if is_aten else getattr(node.target, "__name__", str(node.target))


def short_name(node: Node) -> str:
    """`relu` for `aten.relu_.default`."""
    namespace, _, rest = operator_name(node).partition(".")
    return (rest.partition(".")[0] or namespace).strip("_").removesuffix("_copy")


def is_quantize(node: Node) -> bool:
    return short_name(node).startswith("quantize_")


def is_dequantize(node: Node) -> bool:
    return short_name(node).startswith("dequantize_")


def chooses_scales(node: Node) -> bool:
    return short_name(node).startswith("choose_qparams")


def is_auxiliary(node: Node) -> bool:
    """Whether the op only unpacks, quantizes or dequantizes what another has computed."""
    return node.target is operator.getitem or is_quantize(node) or is_dequantize(node) or chooses_scales(node)


def computes(node: Node) -> bool:
    is_check = short_name(node).startswith(("assert", "sym_"))
    has_result = "val" not in node.meta or bool(tensors_of(node))
    return node.op == "call_function" and has_result and not is_check and not is_auxiliary(node)


def tensors_of(node: Node) -> list[Tensor]:
    """The fake tensors that describe its result."""
    return [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def lineage(node: Node) -> Lineage:
    names: list[str] = []
    sources = node.meta.get("from_node")
    while sources:
        source = sources[0]
        names.append(source.name)
        sources = source.from_node
        if not sources:  # Every export has a `conv2d`.
            names[-1] += f"@{source.graph_id}"
    return tuple(reversed(names))


def ancestries(node: Node) -> Iterator[Lineage]:
    """The lineages of what `node` was made from, nearest first."""
    names = lineage(node)
    return (names[:length] for length in range(len(names), 0, -1))


@dataclass(frozen=True)
class StaticQParams:
    """The arguments of a quantize or dequantize node that has one fixed scale."""

    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype

    @staticmethod
    def of(node: Any) -> StaticQParams | None:
        if not isinstance(node, Node) or not (is_quantize(node) or is_dequantize(node)):
            return None
        arguments: Any = node.args[1:6]
        return StaticQParams(*arguments) if len(arguments) == 5 and isinstance(arguments[0], float) else None

    def stored(self, real: Tensor) -> Tensor:
        levels = torch.round(real * (1 / self.scale)) + self.zero_point
        return levels.clamp(self.low, self.high).to(self.dtype)

    def real(self, stored: Tensor) -> Tensor:
        return (stored.float() - self.zero_point) * self.scale
