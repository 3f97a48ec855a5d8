"""What a lowered program hands to its backends, and what it keeps on the CPU."""

from __future__ import annotations

from collections import Counter

from torch.fx import Node

from qdqlint.report.lowering import Delegation, OperatorCount, Partition, RejectedOp
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.program import Program
from qdqlint.worker.backends.sites import Sites
from qdqlint.worker.backends.trail import Reasons


def delegation_of(lowered: Program, reasons: Reasons, sites: Sites) -> Delegation:
    partitions = []
    delegated: Counter[str] = Counter()
    for module in lowered.delegates.values():
        inside = [node for node in module.original_module.graph.nodes if node.op == "call_function"]
        delegated.update(map(nodes.operator_name, inside))
        layers = dict.fromkeys(sites.of(node).layer for node in inside if nodes.computes(node))
        partitions.append(Partition(module.backend_id, len(inside), tuple(layers)))

    on_cpu = [node for node in lowered.calls if node not in lowered.delegates]
    kept = Counter(map(nodes.operator_name, on_cpu))
    extra = _extra_partitions(lowered, on_cpu)
    rejected = (
        RejectedOp(
            nodes.operator_name(node),
            sites.of(node),
            reasons.get((node.name, nodes.lineage(node))),
            extra[node],
        )
        for node in filter(nodes.computes, on_cpu)
    )
    return Delegation(
        tuple(partitions),
        tuple(OperatorCount(op, delegated[op], kept[op]) for op in sorted(delegated | kept)),
        delegated.total(),
        kept.total(),
        tuple(rejected),
    )


def _extra_partitions(lowered: Program, on_cpu: list[Node]) -> dict[Node, int]:
    """An island of CPU ops keeps apart the partitions that it touches."""
    extra: dict[Node, int] = {}
    for start in on_cpu:
        if start in extra:
            continue
        island, touched, pending = {start}, set(), [start]
        while pending:
            node = pending.pop()
            for neighbour in (*node.all_input_nodes, *node.users):
                if neighbour in lowered.delegates:
                    touched.add(neighbour)
                elif neighbour.op == "call_function" and neighbour not in island:
                    island.add(neighbour)
                    pending.append(neighbour)
        extra.update(dict.fromkeys(island, max(len(touched) - 1, 0)))
    return extra
