"""What sets Arm's quantizers apart: the order of their overrides, their finders and their own configs."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from torch import fx


def is_legacy(quantizer: Any) -> bool:
    """The older implementation, in which the first override wins."""
    return not getattr(quantizer, "use_composable_quantizer", True)


def has_int16(quantizer: Any) -> bool:
    return bool(quantizer.tosa_spec.support_extension("int16"))


@cache
def own_config(activations: str, is_per_channel: bool, is_qat: bool) -> Any:
    module = importlib.import_module("executorch.backends.arm.quantizer")
    factories = {
        "int8": module.get_symmetric_quantization_config,
        "int16": module.get_symmetric_a16w8_quantization_config,
    }
    return factories[activations](is_per_channel=is_per_channel, is_qat=is_qat)


def found_by(selection: Any, model: fx.GraphModule) -> set[fx.Node]:
    """`selection` is a `NodeFinder`, or one or more names or targets of nodes."""
    if hasattr(selection, "find_nodes"):
        return set(selection.find_nodes(model))
    wanted = _items(selection)
    return {node for node in model.graph.nodes if node.name in wanted or node.target in wanted}


def describe(selection: Any) -> str:
    if hasattr(selection, "find_nodes"):
        return ", ".join(map(str, getattr(selection, "names", ()))) or type(selection).__name__
    return ", ".join(map(str, _items(selection)))


def _items(selection: Any) -> list[Any]:
    return list(selection) if isinstance(selection, list | tuple | set) else [selection]
