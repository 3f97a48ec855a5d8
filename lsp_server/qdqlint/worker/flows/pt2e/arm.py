"""What sets Arm's quantizers apart: their finders of nodes, and passes that lose where a node came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from qdqlint.worker.flows.graphs import ops

_CALL, _MODULES, _TRACE = "torch_fn", "nn_module_stack", "stack_trace"
Provenance = dict[str, Any]


def is_legacy(quantizer: Any) -> bool:
    """Whether it is the older implementation, in which the first override wins."""
    return not getattr(quantizer, "use_composable_quantizer", True)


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


def provenance_of(model: fx.GraphModule) -> list[Provenance]:
    calls = (node for node in model.graph.nodes if node.op == "call_function" and node.meta.get(_CALL))
    # Batch norms and dropouts vanish without leaving anything in their place.
    kept = (node for node in calls if ops.name(node) not in ("batch_norm", "dropout"))
    return [{key: node.meta[key] for key in (_CALL, _MODULES, _TRACE) if key in node.meta} for node in kept]


def restore_provenance(nodes: Iterable[fx.Node], originals: Sequence[Provenance]) -> None:
    """Gives the nodes of Arm's decompositions the module and the line of the op that they replace.

    Some of its passes drop both. They keep the order of the graph, though, so such a node comes from the op
    that follows the last one that is still known.
    """
    after = {original[_CALL]: index + 1 for index, original in enumerate(originals)}
    position = 0
    for node in nodes:
        if call := node.meta.get(_CALL):
            position = after.get(call, position)
            if call in after and _TRACE in originals[position - 1]:  # Without the frames of the pass.
                node.meta[_TRACE] = originals[position - 1][_TRACE]
            continue
        modules = list(node.meta.get(_MODULES, ()))
        following = (originals[index] for index in range(position, len(originals)))
        alike = (each for each in following if not modules or list(each.get(_MODULES, ())) == modules)
        node.meta.update(next(alike, {}))
