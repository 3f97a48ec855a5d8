"""Lowers scripts' models to XNNPACK, and times the programs side by side in ExecuTorch's runtime."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

from benchmarks.fixing.plain_run import run_fresh
from benchmarks.fixing.script import Script
from benchmarks.fixing.stored import path_for, store

_LAYER_OPS = ("aten_convolution_default", "aten_linear_default", "aten_addmm_default")
_ROUNDS = 15


def _runtime_sqnr_db(path: Path, batches: Sequence[torch.Tensor], want: torch.Tensor) -> float:
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    got = torch.cat([method.execute([batch.contiguous()])[0].clone() for batch in batches])
    return float(20 * torch.log10(want.norm() / (want - got).norm()))


def _lowered(fields: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    program, facts = (path_for(suffix, "xnnpack", "run", fields) for suffix in (".pte", ".json"))
    if not facts.exists():
        script = Script(**fields)
        variables, _ = run_fresh(script)
        batch = variables["validation"][0]
        exported = torch.export.export(variables[script.variable], (batch,))
        edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        ops = get_delegation_info(edge.exported_program().graph_module).delegation_by_operator
        delegated = sum(ops[name].delegated for name in _LAYER_OPS if name in ops)
        size = program.write_bytes(edge.to_executorch().buffer)
        sqnr_db = _runtime_sqnr_db(program, variables["validation"], variables["want"])
        store(facts, {"delegated": delegated, "pte_bytes": size, "shape": batch.shape, "sqnr_db": sqnr_db})
    return program, json.loads(facts.read_text())


def main() -> None:
    _unsafe_reset_threadpool(1)
    lowered = [_lowered(each) for each in json.load(sys.stdin)]
    programs = [Runtime.get().load_program(path) for path, _ in lowered]
    methods = [each.load_method("forward") for each in programs]
    batch = torch.randn(lowered[0][1]["shape"])

    def seconds(method: Any) -> float:
        start = time.process_time()
        method.execute([batch])
        return time.process_time() - start

    rounds = [[seconds(each) for each in methods] for _ in range(_ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    print(json.dumps([facts | {"time_s": x} for (_, facts), x in zip(lowered, medians, strict=True)]))


if __name__ == "__main__":
    main()
