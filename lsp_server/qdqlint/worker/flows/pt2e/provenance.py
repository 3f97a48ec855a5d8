"""Gives the nodes of a quantizer's own decompositions the module and the line of the op that they replace.

Some of Arm's passes drop both. They keep the order of the graph, though, so such a node comes from the op
that follows the last one that is still known.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from qdqlint.worker.flows.graphs import ops

_CALL, _MODULES, _TRACE = "torch_fn", "nn_module_stack", "stack_trace"
Provenance = dict[str, Any]


def provenance_of(model: fx.GraphModule) -> list[Provenance]:
    calls = (node for node in model.graph.nodes if node.op == "call_function" and node.meta.get(_CALL))
    # Batch norms and dropouts vanish without leaving anything in their place.
    kept = (node for node in calls if ops.name(node) not in ("batch_norm", "dropout"))
    return [{key: node.meta[key] for key in (_CALL, _MODULES, _TRACE) if key in node.meta} for node in kept]


def restore(nodes: Iterable[fx.Node], originals: Sequence[Provenance]) -> None:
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
