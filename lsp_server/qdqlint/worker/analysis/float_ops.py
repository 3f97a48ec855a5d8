"""Finds the ops that run in float between quantized ones: after a dequantize, and before a static quantize.

Under dynamic and weight-only quantization all else is meant to be float, so they have no such ops.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from qdqlint.report import Layer
from qdqlint.report.inventory import FloatOp
from qdqlint.worker.capture.usercode import stack
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.tensors import Batch, as_called

_Call = tuple[str, str]
"""An op, and the module that it runs in."""

_QUANTIZE = ("quantize_per_", "quantize_affine")
_MOVES_VALUES = {
    *("view", "reshape", "unsafe_view", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "movedim", "expand", "expand_as", "contiguous", "clone", "alias"),
    *("detach", "to", "type_as", "float", "identity", "dropout", "dropout2d", "feature_dropout"),
    *("getitem", "get", "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind"),
}
_READS_THE_SHAPE = {"size", "dim", "getattr", "sym_size"}


def float_ops_of_graph(converted: fx.GraphModule, layers: Sequence[Layer]) -> tuple[FloatOp, ...]:
    nodes = list(converted.graph.nodes)
    names = {node: _op_of(node, converted) for node in nodes}
    inputs = _reached((node for node in nodes if node.op == "placeholder"), lambda node: node.users)
    starts = [node for node in inputs if names[node].startswith("dequantize")]
    ends = [node for node in inputs if names[node].startswith(_QUANTIZE)]
    static = [node for node in ends if inputs.isdisjoint(node.all_input_nodes[1:])]

    def float_values(neighbours: Iterable[fx.Node]) -> list[fx.Node]:
        kept = (each for each in neighbours if names[each] not in _READS_THE_SHAPE and _is_float(each))
        return [each for each in kept if not names[each].startswith(("dequantize", *_QUANTIZE))]

    between = _reached(starts, lambda node: float_values(node.users))
    between &= _reached(static, lambda node: float_values(node.all_input_nodes))
    is_quantized = _quantized_test(converted, names, inputs, layers)
    floats = (node for node in nodes if node in between and not is_quantized(node))
    return _grouped((names[node], _module_of(node)) for node in floats)


def _reached(starts: Iterable[fx.Node], step: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    pending = list(starts)
    found = set(pending)
    while pending:
        new = set(step(pending.pop())) - found
        found |= new
        pending += new
    return found


def _quantized_test(
    converted: fx.GraphModule, names: dict[fx.Node, str], inputs: set[fx.Node], layers: Sequence[Layer]
) -> Callable[[fx.Node], bool]:
    """In a graph that is not lowered yet, the quantized ops too stand between a dequantize and a quantize."""
    if any("quantization_annotation" in node.meta for node in names):
        return _is_annotated
    has_stored_weights = any(op.startswith("dequantize") and x not in inputs for x, op in names.items())
    if not (has_stored_weights or any(".reference." in type(x).__module__ for x in converted.modules())):
        return lambda node: False
    quantized = [layer for layer in layers if layer.quantized]
    known = {name for layer in quantized for name in (layer.fqn, layer.op, *layer.fused)}
    return lambda node: names[node] in known or (node.op == "call_module" and node.target in known)


def _is_annotated(node: fx.Node) -> bool:
    """An op in the middle of a fused pattern has no specs, but is claimed like the ops around it."""
    annotation = node.meta.get("quantization_annotation")
    if annotation is None:
        return False
    if annotation.output_qspec or any(annotation.input_qspec_map.values()):
        return True
    fused_into = (each for each in node.all_input_nodes if len(each.users) == 1)
    return any("quantization_annotation" in each.meta and _is_annotated(each) for each in fused_into)


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return value.is_floating_point() if isinstance(value, Tensor) else node.op != "output"


def _op_of(node: fx.Node, converted: fx.GraphModule) -> str:
    if node.op == "call_module":
        return type(converted.get_submodule(str(node.target))).__name__.lower()
    return _op_name(node.target) if node.op.startswith("call_") else ""


def _op_name(function: Any) -> str:
    return str(getattr(function, "__name__", function)).partition(".")[0].strip("_").removesuffix("_copy")


def _module_of(node: fx.Node) -> str:
    if node.op == "call_module":
        return str(node.target)
    paths = (path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()))
    return str(next(paths, "")).removeprefix("L['self']").lstrip(".")


def float_ops_of_pass(models: ModelPair, batch: Batch) -> tuple[FloatOp, ...]:
    """For a model that has no graph, and passes torch's quantized tensors from layer to layer."""
    with torch.no_grad(), as_called(0, batch), _DequantizedValues() as followed:
        models.run_quantized(batch, lambda *_: None)
    return _grouped(followed.calls[index] for index in sorted(followed.between))


class _DequantizedValues(TorchFunctionMode):
    """Follows each dequantized tensor through the ops that it passes, until it is quantized again."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.between: set[int] = set()
        self._made_by: Any = WeakIdKeyDictionary()
        """For each float tensor, the indices of the calls that it went through since it was dequantized."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = function(*args, **kwargs or {}), _op_name(function)
        given = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        pasts = [self._made_by[each] for each in given if each in self._made_by]
        past = frozenset[int]().union(*pasts)
        made = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point()]
        if op.startswith(_QUANTIZE):
            self.between |= past
        elif op == "dequantize" and (given[0].is_quantized or pasts):
            self._made_by.update((each, past) for each in made)
        elif pasts and made:
            self._made_by.update((each, past | {len(self.calls)}) for each in made)
            self.calls.append((op, _running_module()))
        return result


def _running_module() -> str:
    frames = (frame for frame in stack(sys._getframe()) if frame.f_code.co_name == "forward")
    owners = (frame.f_locals.get(name) for frame in frames for name in frame.f_code.co_varnames[:1])
    running = [each for each in owners if isinstance(each, nn.Module)]
    names = (name for root in running[-1:] for name, each in root.named_modules() if each is running[0])
    return next(names, "")


def _grouped(calls: Iterable[_Call]) -> tuple[FloatOp, ...]:
    by_op = defaultdict(list)
    for op, module in calls:
        if op not in _MOVES_VALUES:
            by_op[op].append(module)
    found = (FloatOp(op, len(modules), tuple(dict.fromkeys(modules))) for op, modules in by_op.items())
    return tuple(sorted(found, key=lambda each: -each.calls))
