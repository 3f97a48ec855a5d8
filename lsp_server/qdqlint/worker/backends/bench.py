"""Runs any stage on the same inputs, from the same state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qdqlint.report.lowering import StageName
from qdqlint.worker.backends import nodes, runtime
from qdqlint.worker.backends.nodes import Grid
from qdqlint.worker.backends.program import Leaves, Program, Visit
from qdqlint.worker.backends.registry import backend_of
from qdqlint.worker.backends.trail import Trail
from qdqlint.worker.compare.tensors import same_randomness

_BATCHES = 2
"""Enough to see state carried from call to call. The TOSA reference model takes many seconds for each."""


@dataclass(frozen=True)
class Bench:
    exported: Program
    batches: list[Leaves]
    state: Mapping[str, Tensor]

    def in_pytorch(self, program: Program, visit: Visit = lambda node, value: value) -> list[Leaves]:
        with same_randomness(0):
            return list(program.run(self._inputs_of(program), self.state, visit))

    def natively(self, trail: Trail, stage: StageName) -> list[Leaves]:
        """Only for a child process."""
        program = trail.steps[stage].program
        batches = self._inputs_of(program)
        if stage == "serialized":
            backends = [partition.backend_id for partition in program.delegates.values()]
            data = runtime.external_data(trail.serialized)
            execute = runtime.load(trail.serialized.buffer, trail.method, program.inputs, backends, data)
            return [execute(batch)[-len(program.outputs) :] for batch in batches]
        loaded = {call: backend_of(each.backend_id).load(each) for call, each in program.delegates.items()}
        with same_randomness(0):
            return list(program.run(batches, self.state, partitions=loaded))

    def _inputs_of(self, program: Program) -> list[Leaves]:
        """A pass such as `QuantizeInputs` leaves the first quantization to the caller."""

        def adapted(value: Any, node: Node, original: Node) -> Any:
            grid = next(filter(None, map(Grid.of, original.users)), None)
            takes_integers = any(not fake.is_floating_point() for fake in nodes.tensors_of(node))
            return grid.stored(value) if grid and takes_integers and value.is_floating_point() else value

        return [list(map(adapted, batch, program.inputs, self.exported.inputs)) for batch in self.batches]

    def real_outputs(self, outputs: list[Leaves]) -> list[Leaves]:
        """And `QuantizeOutputs` the last dequantization."""
        grids = [
            Grid.of(node) if isinstance(node, Node) and nodes.is_dequantize(node) else None
            for node in self.exported.outputs
        ]

        def adapted(value: Any, grid: Grid | None) -> Any:
            return (
                grid.real(value)
                if grid and isinstance(value, Tensor) and value.dtype == grid.dtype
                else value
            )

        return [list(map(adapted, each, grids)) if len(each) == len(grids) else each for each in outputs]


def fitting_batches(trail: Trail, offered: Iterator[Leaves], is_stateful: bool) -> list[Leaves]:
    """Those of `offered` that the exported program takes, or else its example inputs."""
    inputs = trail.steps["exported"].program.inputs
    batches: list[Leaves] = []
    for batch in offered:
        if len(batches) < _BATCHES and (fitted := _fitted(batch, inputs)):
            batches.append(fitted)
    if not batches and trail.example is not None and len(trail.example) == len(inputs):
        batches = [trail.example]
    return (batches * _BATCHES)[:_BATCHES] if is_stateful else batches


def _fitted(batch: Leaves, inputs: Sequence[Node]) -> Leaves | None:
    """A model is often calibrated on batches and deployed on single samples."""
    if len(batch) != len(inputs):
        return None
    fitted = []
    for value, node in zip(batch, inputs, strict=True):
        fake = node.meta.get("val")
        if isinstance(fake, Tensor):
            if not isinstance(value, Tensor) or (value.dtype, value.dim()) != (fake.dtype, fake.dim()):
                return None
            if value.dim() and isinstance(fake.shape[0], int):
                value = value[: fake.shape[0]]
            if not all(map(_admits, fake.shape, value.shape)):
                return None
        fitted.append(value)
    return fitted


def _admits(dimension: Any, size: int) -> bool:
    if isinstance(dimension, int):
        return dimension == size
    return size in dimension.node.shape_env.bound_sympy(dimension.node.expr)


def starting_state(trail: Trail, programs: Sequence[Program]) -> tuple[dict[str, Tensor], list[str]]:
    """With the buffers that start at zero in every stage, because the `.pte` does not hold their values."""
    state = {name: value for program in reversed(programs) for name, value in program.state.items()}
    state |= trail.steps["exported"].program.state
    serialized = trail.program("serialized")
    buffers = serialized.buffers.items() if serialized else ()
    lost = [
        name
        for node, name in buffers
        if not node.meta.get("et_init_buffer") and name in state and state[name].any()
    ]
    return state | {name: torch.zeros_like(state[name]) for name in lost}, lost
