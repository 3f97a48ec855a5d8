"""What the ATen ops of an exported graph do, as far as the comparison cares."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qdqlint.report.layer import Obstacle
from qdqlint.worker.compare.tensors import is_dense

ANNOTATION = "quantization_annotation"
CONVOLUTIONS = {"convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}
RECURRENT = {f"{kind}{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("", "_cell")}
WEIGHT_POSITION = {**dict.fromkeys((*CONVOLUTIONS, "linear", "mm", "matmul"), 1), "embedding": 0, "addmm": 2}
LAYERS = {*CONVOLUTIONS, "linear", "embedding"}
CLAMPS = {"relu", "relu6", "hardtanh", "clamp"}
FUSED_WHEN_ANNOTATED = {"gelu", "silu", "hardswish", "leaky_relu", "tanh", "batch_norm"}
ARITHMETIC = {"add", "sub", "mul", "cat", "concat", "concatenate", "stack"}
JOINS = {"cat", "concat", "concatenate", "stack"}
_VIEWS = {"view", "reshape", "_unsafe_view", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_REORDERINGS = {"permute", "transpose", "t", "movedim", "flip", "roll", "expand", "expand_as"}
_SHUFFLES = {"pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
_COPIES = {"contiguous", "clone", "alias", "detach", "lift_fresh", "dropout", "feature_dropout"}
RESHAPES = _VIEWS | _REORDERINGS | _SHUFFLES | _COPIES
SELECTIONS = {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "repeat"}
ON_THE_SAME_GRID = RESHAPES | SELECTIONS | JOINS | CLAMPS | {"max_pool1d", "max_pool2d", "upsample_nearest2d"}
"""Given quantized values, these ops put out values that quantize to themselves."""

_CONTROL_FLOW = {"cond", "while_loop", "scan", "map_impl", "associative_scan"}
_KNOWN_NAMESPACES = {"aten", "prims", "quantized_decomposed", "torchao"}


class PythonOp:
    """An op of a traced graph. It has no schema, so it is told what a schema would say."""

    def __init__(self, name: str, function: Callable[..., Any], obstacle: Obstacle | None = None) -> None:
        self.__name__ = name
        self.function = function
        self.obstacle = obstacle
        self.in_place = False
        self.aliases = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def name(node: Node) -> str:
    """`relu` for `aten.relu_.default`. An item of a tuple goes by the op that made the tuple."""
    if node.op != "call_function":
        return ""
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return name(node.args[0])
    text = getattr(node.target, "__name__", "").partition(".")[0].rstrip("_").removesuffix("_copy")
    return "batch_norm" if "batch_norm" in text else text


def is_float_tensor(node: Node) -> bool:
    value = node.meta.get("val")
    if value is None:  # The passes of prepare and convert leave some of their nodes without.
        return node.op != "output" and "val" not in node.meta and not name(node).startswith("_assert")
    return isinstance(value, torch.Tensor) and value.is_floating_point() and is_dense(value)


def is_reshape(node: Node) -> bool:
    if name(node) in ("to", "_to", "type_as"):
        dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in (node, node.all_input_nodes[0])}
        return len(dtypes) == 1
    return name(node) in RESHAPES and not is_random(node)


def argument(node: Node, *names: str) -> Any:
    for position, parameter in enumerate(_parameters(node)):
        if parameter.name in names:
            given = node.args[position] if position < len(node.args) else parameter.default_value
            return node.kwargs.get(parameter.name, given)
    return None


def _parameters(node: Node) -> list[Any]:
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    return schema.arguments if schema else []


def leave_training_mode(node: Node) -> None:
    """Export bakes the mode into the arguments of dropout and batch norm."""
    for position, parameter in enumerate(_parameters(node)):
        if parameter.name in ("train", "training") and position < len(node.args):
            node.update_arg(position, False)


def is_in_place(node: Node) -> bool:
    if isinstance(node.target, PythonOp):
        return node.target.in_place
    first = next(iter(_parameters(node)), None)
    return bool(first and first.alias_info and first.alias_info.is_write and isinstance(node.args[0], Node))


def may_alias_its_input(node: Node) -> bool:
    if isinstance(node.target, PythonOp):
        return node.target.aliases
    first = next(iter(_parameters(node)), None)
    aliases = node.target is operator.getitem or "dropout" in name(node) or bool(first and first.alias_info)
    return aliases and bool(node.args) and isinstance(node.args[0], Node)


def is_random(node: Node) -> bool:
    if isinstance(node.target, PythonOp):
        return node.target.obstacle == "random"
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    if argument(node, "train", "training") is False:
        return False
    return bool(argument(node, "dropout_p", "dropout", *(["p"] * ("dropout" in name(node)))) != 0)


def has_data_dependent_shape(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and bool(free_unbacked_symbols(value.shape))


def obstacle(node: Node) -> Obstacle | None:
    if node.op != "call_function" or node.target is operator.getitem:
        return None
    if isinstance(node.target, PythonOp):
        return node.target.obstacle
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "control flow" if name(node) in _CONTROL_FLOW else "opaque"
    if is_random(node):
        return "random"
    if has_data_dependent_shape(node) and not any(map(has_data_dependent_shape, node.all_input_nodes)):
        return "data-dependent shape"
    return None if getattr(node.target, "namespace", "aten") in _KNOWN_NAMESPACES else "opaque"


def weight_channel_dim(node: Node) -> int:
    return 1 if "transpose" in name(node) or name(node) in ("addmm", "mm", "matmul") else 0


def annotation(node: Node) -> Any:
    return node.meta.get(ANNOTATION)


def module_stack(node: Node) -> list[tuple[str, str]]:
    """The names and classes of the modules around `node`, outermost first."""
    return [
        (path.removeprefix("L['self']").lstrip("."), cls if isinstance(cls, str) else qualified_name(cls))
        for path, cls in node.meta.get("nn_module_stack", {}).values()
    ]


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
