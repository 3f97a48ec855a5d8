"""Runs any stage on the same inputs, from the same state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qdqlint.report.lowering import StageName
from qdqlint.worker.backends import nodes, runtime
from qdqlint.worker.backends.delegates.registry import backend_of
from qdqlint.worker.backends.lowering_record import LoweringRecord
from qdqlint.worker.backends.nodes import StaticQParams
from qdqlint.worker.backends.program import Leaves, OnResult, Program
from qdqlint.worker.compare.tensors import same_randomness

_BATCHES = 2
"""Enough to see state carried from call to call. The TOSA reference model takes many seconds for each."""


class StageExecutor:
    """Holds the batches and the buffers' first values that all stages of one lowering are run with.

    The batches are those of `offered` that the exported program takes, or else its example inputs.
    """

    def __init__(self, record: LoweringRecord, offered: Iterable[Leaves]) -> None:
        self.record = record
        self.programs = record.stages
        self.exported = record.stages["exported"]
        programs = (*reversed(record.stages.values()), self.exported)
        state = {name: value for program in programs for name, value in program.state.items()}
        buffers = record.stages["serialized"].buffers if "serialized" in record.stages else {}
        unsaved = (name for node, name in buffers.items() if not node.meta.get("et_init_buffer"))
        self._zeroed = [name for name in unsaved if name in state and state[name].any()]
        self._state = state | {name: torch.zeros_like(state[name]) for name in self._zeroed}

        inputs = self.exported.inputs
        batches = list(islice(filter(None, (_fitted(batch, inputs) for batch in offered)), _BATCHES))
        if not batches and record.example is not None and len(record.example) == len(inputs):
            batches = [record.example]
        self.batches = (batches * _BATCHES)[:_BATCHES] if state else batches

    def notes(self) -> list[str]:
        names = ", ".join(f"`{name}`" for name in self._zeroed)
        note = (
            f"The .pte does not hold the first value of {names}, so every stage starts with zeros there. "
            "ExecuTorch's `InitializedMutableBufferPass` would store it."
        )
        return [note] * bool(names)

    def in_pytorch(self, program: Program, on_result: OnResult = lambda node, value: value) -> list[Leaves]:
        """Its outputs have been through `real_outputs`."""
        with same_randomness(0):
            return self.real_outputs(program.run(self._inputs_of(program), self._state, on_result))

    def natively(self, record: LoweringRecord, stage: StageName) -> list[Leaves]:
        """Only for a child process. `record` may be that of another lowering of the same model."""
        program = record.stages[stage]
        batches = self._inputs_of(program)
        if stage == "serialized":
            backends = [partition.backend_id for partition in program.delegates.values()]
            data = runtime.external_data(record.serialized)
            execute = runtime.load(record.serialized.buffer, record.method, program.inputs, backends, data)
            return [execute(batch)[-len(program.outputs) :] for batch in batches]
        loaded = {call: backend_of(each).load(each) for call, each in program.delegates.items()}
        with same_randomness(0):
            return list(program.run(batches, self._state, partitions=loaded))

    def _inputs_of(self, program: Program) -> list[Leaves]:
        """A pass such as `QuantizeInputs` leaves the first quantization to the caller."""

        def adapted(value: Any, node: Node, original: Node) -> Any:
            qparams = next(filter(None, map(StaticQParams.of, original.users)), None)
            takes_integers = any(not fake.is_floating_point() for fake in nodes.tensors_of(node))
            if qparams and takes_integers and value.is_floating_point():
                return qparams.stored(value)
            return value

        return [list(map(adapted, batch, program.inputs, self.exported.inputs)) for batch in self.batches]

    def real_outputs(self, outputs: Iterable[Leaves]) -> list[Leaves]:
        """Dequantizes what a pass such as `QuantizeOutputs` has left as integers."""
        by_output = [
            StaticQParams.of(node) if isinstance(node, Node) and nodes.is_dequantize(node) else None
            for node in self.exported.outputs
        ]

        def adapted(value: Any, qparams: StaticQParams | None) -> Any:
            if qparams and isinstance(value, Tensor) and value.dtype == qparams.dtype:
                return qparams.real(value)
            return value

        return [
            list(map(adapted, each, by_output)) if len(each) == len(by_output) else each for each in outputs
        ]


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
