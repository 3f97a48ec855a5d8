"""Counts what a stage holds: its operators, dtypes and annotations, and what was delegated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qdqlint.report.lowering import (
    AnnotationCount,
    Delegation,
    OperatorCount,
    Partition,
    RejectedOp,
    Stage,
    StageName,
)
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.lowering_record import RejectionReasons
from qdqlint.worker.backends.program import Program
from qdqlint.worker.compare.tensors import torch_name
from qdqlint.worker.flows.graphs import ops


def counted_stage(name: StageName, program: Program, not_run: str) -> Stage:
    given = (
        program.attributes.get(node, node.meta.get("val")) for node in (*program.inputs, *program.attributes)
    )
    return Stage(
        name,
        program.location,
        operators=counts_of(map(nodes.operator_name, program.calls)),
        placeholder_dtypes=counts_of(torch_name(value.dtype) for value in given if isinstance(value, Tensor)),
        operator_dtypes=counts_of(torch_name(dtype) for node in program.calls for dtype in _dtypes(node)),
        annotations=_annotations(program) if name == "transformed" else (),
        not_run=not_run,
    )


def counts_of(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def _dtypes(node: Node) -> list[torch.dtype]:
    if tensors := nodes.tensors_of(node):
        return [tensor.dtype for tensor in tensors]
    # `convert_pt2e` does not describe the results of the nodes that it adds.
    if nodes.is_quantize(node):
        return [argument for argument in node.args if isinstance(argument, torch.dtype)]
    return [torch.float32] * nodes.is_dequantize(node)


def _annotations(program: Program) -> tuple[AnnotationCount, ...]:
    found: Counter[tuple[str, tuple[str, ...], str]] = Counter()
    for node in program.calls:
        if annotation := ops.annotation(node):
            inputs = tuple(map(_qspec, (annotation.input_qspec_map or {}).values()))
            found[nodes.operator_name(node), inputs, _qspec(annotation.output_qspec)] += 1
    return tuple(AnnotationCount(*key, count) for key, count in found.most_common())


def _qspec(spec: Any) -> str:
    if spec is None or not hasattr(spec, "dtype"):
        return "none" if spec is None else "shared"
    scheme = str(spec.qscheme or "").removeprefix("torch.").replace("per_", "per-").replace("_", " ")
    kinds = {"derived": hasattr(spec, "derived_from"), "fixed": hasattr(spec, "scale")}
    kinds["dynamic"] = getattr(spec, "is_dynamic", False)
    return " ".join(filter(None, [torch_name(spec.dtype), scheme, *(kind for kind in kinds if kinds[kind])]))


def delegation_of(lowered: Program, reasons: RejectionReasons, layer_map: LayerMap) -> Delegation:
    partitions = []
    delegated: Counter[str] = Counter()
    for module in lowered.delegates.values():
        inside = [node for node in module.original_module.graph.nodes if node.op == "call_function"]
        delegated.update(map(nodes.operator_name, inside))
        layers = dict.fromkeys(layer_map.of(node).layer for node in inside if nodes.computes(node))
        partitions.append(Partition(module.backend_id, len(inside), tuple(layers)))

    on_cpu = [node for node in lowered.calls if node not in lowered.delegates]
    kept = Counter(map(nodes.operator_name, on_cpu))
    extra = _extra_partitions(lowered, on_cpu)
    rejected = (
        RejectedOp(
            nodes.operator_name(node),
            layer_map.of(node),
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
    """For each CPU op, how many partitions its connected region of CPU ops adds by splitting them."""
    extra: dict[Node, int] = {}
    for start in on_cpu:
        if start in extra:
            continue
        region, touched, pending = {start}, set(), [start]
        while pending:
            node = pending.pop()
            for neighbour in (*node.all_input_nodes, *node.users):
                if neighbour in lowered.delegates:
                    touched.add(neighbour)
                elif neighbour.op == "call_function" and neighbour not in region:
                    region.add(neighbour)
                    pending.append(neighbour)
        extra.update(dict.fromkeys(region, max(len(touched) - 1, 0)))
    return extra
