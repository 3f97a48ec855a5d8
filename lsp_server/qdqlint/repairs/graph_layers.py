"""Finds the linear layers and convolutions of a prepared model."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import Tensor, fx, nn

from qdqlint.repairs.observers import Observer, is_observer

_LAYER_OPS = ("aten::linear", "aten::conv1d", "aten::conv2d", "aten::conv3d")
_LAYER_MODULES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_GEOMETRY = ("stride", "padding", "dilation", "groups", "padding_mode")


@dataclass
class GraphLayer:
    """A layer whose weight and bias nothing else uses."""

    node: fx.Node
    input: fx.Node
    weight_name: str
    bias_name: str | None
    observer: Observer | None
    """The weight's. In the FX and eager flows it is made from the module's qconfig, as `convert` does."""
    geometry: dict[str, Any]
    """A convolution's stride, padding and so on."""


def attribute_at(model: nn.Module, name: object) -> Any:
    return reduce(getattr, str(name).split("."), model)


def observer_at(prepared: nn.Module, node: fx.Node) -> Observer | None:
    module = attribute_at(prepared, node.target) if node.op == "call_module" else None
    return module if is_observer(module) else None


def unshared_module(model: nn.Module, path: list[str]) -> Any:
    """Puts a shallow copy at `path`, since the float model may hold the same module."""
    for name in path:
        child = copy.copy(getattr(model, name))
        vars(child).update({key: vars(child)[key].copy() for key in ("_parameters", "_buffers", "_modules")})
        setattr(model, name, child)
        model = child
    return model


def replace_attribute(model: nn.Module, name: str, values: Tensor) -> None:
    """The old tensor stays as it is, since the float model may hold it too."""
    *path, last = name.split(".")
    owner = unshared_module(model, path)
    old = getattr(owner, last)
    new = old.detach().clone().copy_(values.reshape(old.shape))
    setattr(owner, last, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)


def graph_layers(prepared: nn.Module, graph: fx.Graph) -> dict[fx.Node, GraphLayer]:
    uses: Counter[int] = Counter()
    for node in graph.nodes:
        if node.op == "get_attr":
            readers = (len(user.users) if observer_at(prepared, user) else 1 for user in node.users)
            uses[id(attribute_at(prepared, node.target))] += sum(readers)
        elif node.op == "call_module":
            uses.update(map(id, attribute_at(prepared, node.target).parameters()))
    found = (_op_layer(prepared, node) or _module_layer(prepared, node) for node in graph.nodes)
    return {
        layer.node: layer
        for layer in filter(None, found)
        if all(uses[id(attribute_at(prepared, x))] == 1 for x in (layer.weight_name, layer.bias_name) if x)
    }


def _op_layer(prepared: nn.Module, node: fx.Node) -> GraphLayer | None:
    schema = getattr(node.target, "_schema", None)
    if schema is None or schema.name not in _LAYER_OPS:
        return None
    given: dict[str, Any] = {each.name: each.default_value for each in schema.arguments}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    observed = filter(None, (given["weight"], given["bias"]))
    weight, *bias = sources = [each.args[0] if observer_at(prepared, each) else each for each in observed]
    if any(each.op != "get_attr" for each in sources):
        return None
    geometry = {name: given[name] for name in _GEOMETRY if name in given}
    observer = observer_at(prepared, given["weight"])
    return GraphLayer(
        node, given["input"], weight.target, bias[0].target if bias else None, observer, geometry
    )


def _module_layer(prepared: nn.Module, node: fx.Node) -> GraphLayer | None:
    if node.op != "call_module":
        return None
    name, module = str(node.target), attribute_at(prepared, node.target)
    qconfig = getattr(module, "qconfig", None)
    if isinstance(module, nn.Sequential) and [type(each) for each in module][1:] == [nn.ReLU]:
        name, module = f"{name}.0", module[0]
    if type(module) not in _LAYER_MODULES:
        return None
    geometry = {key: getattr(module, key) for key in _GEOMETRY if hasattr(module, key)}
    observer = qconfig.weight().to(module.weight.device) if qconfig else None
    bias_name = None if module.bias is None else f"{name}.bias"
    return GraphLayer(node, node.all_input_nodes[0], f"{name}.weight", bias_name, observer, geometry)
