"""The operators, dtypes and annotations of one stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qdqlint.report.lowering import AnnotationCount, Stage, StageName
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.program import Program
from qdqlint.worker.backends.trail import Step
from qdqlint.worker.flows.graphs import ops


def counted_stage(name: StageName, step: Step) -> Stage:
    program = step.program
    given = (
        program.attributes.get(node, node.meta.get("val")) for node in (*program.inputs, *program.attributes)
    )
    return Stage(
        name,
        step.location,
        operators=tally(map(nodes.operator_name, program.calls)),
        placeholder_dtypes=tally(_name(value.dtype) for value in given if isinstance(value, Tensor)),
        operator_dtypes=tally(_name(dtype) for node in program.calls for dtype in _dtypes(node)),
        annotations=_annotations(program) if name == "transformed" else (),
    )


def tally(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
    return " ".join(filter(None, [_name(spec.dtype), scheme, *(kind for kind in kinds if kinds[kind])]))
