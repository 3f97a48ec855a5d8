"""Lowers the edge program again, as the script did, but with other outputs. Only for a child process."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

from qdqlint.report.lowering import StageName
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.delegates.registry import BACKENDS
from qdqlint.worker.backends.lowering_record import LoweringRecord
from qdqlint.worker.backends.program import Program, copied_graph


def relowered(record: LoweringRecord, stage: StageName, outputs: Sequence[Node]) -> LoweringRecord:
    """Up to `stage`. `outputs` are nodes of the edge program, and a quantized one is dequantized."""
    exir = importlib.import_module("executorch.exir")
    for backend in BACKENDS.values():
        backend.before_relowering()
    program = _with_outputs(record.stages["edge"], outputs)
    unchecked = exir.EdgeCompileConfig(_check_ir_validity=False)
    manager = exir.EdgeProgramManager({record.method: program}, compile_config=unchecked)
    for partitioner in record.partitioners:
        manager = manager.to_backend(partitioner)
    record = record.reaching("lowered", manager)
    if stage == "serialized":
        manager = manager.to_executorch(record.config)
        record = dataclasses.replace(record.reaching("serialized", manager), serialized=manager)
    return record


def _with_outputs(edge: Program, outputs: Sequence[Node]) -> ExportedProgram:
    assert edge.signature
    graph = copied_graph(edge.graph)
    copies = dict(zip(edge.graph.nodes, graph.nodes, strict=True))
    position = {node: index for index, node in enumerate(edge.graph.nodes)}
    end = max(position[node] for node in outputs)
    is_whole = all(
        position[node] <= end for node in edge.outputs if node in position and not nodes.is_auxiliary(node)
    )

    results, specs = [], []
    for result, spec in zip(edge.results, edge.signature.output_specs, strict=True):
        if spec.kind != OutputKind.USER_OUTPUT and (is_whole or position[result] <= end):
            results.append(copies[result])
            specs.append(copy.deepcopy(spec))
    for node in outputs:
        results.append(_readable(copies[node]))
        specs.append(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(results[-1].name), None))
    output = graph.output_node()
    output.args = (tuple(results),)
    output.meta["val"] = [result.meta["val"] for result in results]
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output") and not node.users:
            graph.erase_node(node)

    submodules = {str(node.target): value for node, value in edge.attributes.items() if node.op == "get_attr"}
    root, *others = edge.parts["module_call_graph"]
    call = dataclasses.replace(root.signature, out_spec=pytree.tree_structure(tuple(range(len(outputs)))))
    parts = dict(edge.parts)
    parts["module_call_graph"] = [dataclasses.replace(root, signature=call), *others]
    signature = ExportGraphSignature(copy.deepcopy(edge.signature.input_specs), specs)
    return ExportedProgram(fx.GraphModule(submodules, graph), graph, signature, **parts)


def _readable(node: Node) -> Node:
    """As a model would return it, which is what partitioners are made for."""
    if not nodes.is_quantize(node):
        return node
    dialect: Any = importlib.import_module("executorch.exir.dialects._ops").ops.edge
    with node.graph.inserting_after(node):
        real = node.graph.call_function(
            dialect.quantized_decomposed.dequantize_per_tensor.default, (node, *node.args[1:6])
        )
    real.meta = node.meta | {"val": node.meta["val"].to(torch.float32)}
    real.meta.pop("tensor_meta", None)
    return real
