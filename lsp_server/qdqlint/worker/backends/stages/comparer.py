"""Runs each stage of a lowering that can run here, and compares it with the one before."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from qdqlint.report.lowering import Comparison, Stage, StageFailure, StageName, Tolerance
from qdqlint.worker.backends import nodes, runtime
from qdqlint.worker.backends.delegates.registry import backend_of, destinations
from qdqlint.worker.backends.isolation import NativeError, UnavailableError, isolated
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.lowering_record import LoweringRecord, StageProgram
from qdqlint.worker.backends.program import Leaves, NodeError, Program
from qdqlint.worker.backends.stages.boundaries import precision_of
from qdqlint.worker.backends.stages.deviation import deviation_of_outputs, sqnr_of_outputs
from qdqlint.worker.backends.stages.executor import StageExecutor, fitting_batches, starting_state
from qdqlint.worker.backends.stages.fault_locator import FaultLocator
from qdqlint.worker.flows.graphs import ops

_NO_INPUTS = "The program has no example inputs, and the script gave the model none that fit it."
_TRAINED = "The model has been trained since."
_WRAPPED = "The script exports this model as a part of a larger one."
_RANDOM = "The model draws random numbers, and the runtime would draw other ones."


class StageComparer:
    """Fills in the stages of one lowering with their comparisons, or with why they were not run."""

    def __init__(
        self,
        record: LoweringRecord,
        stages: Mapping[StageName, StageProgram],
        trained: bool,
        offered: Iterator[Leaves],
        layer_map: LayerMap,
        tolerance: Tolerance,
        progress: Callable[[str], None],
    ) -> None:
        self._progress = progress
        self._record = record
        self._programs = {name: stage.program for name, stage in stages.items()}
        self._trained = trained
        self._layer_map = layer_map
        self._tolerance = tolerance
        self._outputs: dict[StageName, list[Leaves]] = {}
        state, self._zeroed = starting_state(record, list(self._programs.values()))
        batches = fitting_batches(record, offered, bool(state))
        self._executor = StageExecutor(self._programs["exported"], batches, state)
        self._locator = FaultLocator(record, self._executor, layer_map, tolerance)

    @property
    def batches(self) -> int:
        return len(self._executor.batches)

    def notes(self) -> list[str]:
        names = ", ".join(f"`{name}`" for name in self._zeroed)
        note = (
            f"The .pte does not hold the first value of {names}, so every stage starts with zeros there. "
            "ExecuTorch's `InitializedMutableBufferPass` would store it."
        )
        return [note] * bool(names)

    def completed(self, stage: Stage) -> Stage:
        """Must be given the stages in order."""
        if stage.failure:
            self._progress("Looking for the layer that cannot be lowered")
            return dataclasses.replace(stage, failure=self._with_layer(stage.name, stage.failure))
        if reason := self._why_not_run(stage.name):
            return dataclasses.replace(stage, not_run=reason)
        self._progress(f"Running the {stage.name} stage")
        program, runs_on = self._programs[stage.name], self._native_runner(stage.name)
        try:
            if runs_on:
                outputs = isolated(partial(self._executor.natively, self._record, stage.name))
            else:
                outputs = self._executor.in_pytorch(program)
        except UnavailableError as error:
            return dataclasses.replace(stage, not_run=str(error))
        except NodeError as error:
            # PyTorch is only our stand-in here: an op may exist for the device alone.
            (node,) = (node for node in program.graph.nodes if node.name == error.node_name)
            if isinstance(error.__cause__, NotImplementedError):
                return dataclasses.replace(stage, not_run=f"PyTorch cannot run {nodes.operator_name(node)}.")
            failure = StageFailure("running", str(error).partition("\n")[0], self._layer_map.of(node))
            return dataclasses.replace(stage, not_run="It failed in PyTorch.", failure=failure)
        except NativeError as error:
            self._progress("Looking for the layer that fails")
            failure = self._with_layer(stage.name, StageFailure("running", str(error)))
            return dataclasses.replace(stage, not_run=f"It failed on {runs_on}.", failure=failure)

        outputs = self._executor.real_outputs(outputs)
        comparison = self._compared(stage.name, outputs) if self._outputs else None
        floats = self._outputs.get("float")
        self._outputs[stage.name] = outputs
        return dataclasses.replace(
            stage,
            ran_on=runs_on or "PyTorch",
            comparison=comparison,
            float_sqnr_db=sqnr_of_outputs(floats, outputs) if floats else None,
            not_run=None,
        )

    def _why_not_run(self, name: StageName) -> str | None:
        if not self._executor.batches:
            return _NO_INPUTS
        if name in ("float", "transformed") and self._trained:
            return _TRAINED
        is_pt2e = name not in self._record.stages
        if is_pt2e and not _computes_no_more(self._executor.exported, self._programs["quantized"]):
            return _WRAPPED
        if name != "serialized":
            return None
        if any(map(ops.is_random, self._executor.exported.calls)):
            return _RANDOM
        targets = destinations(self._record)
        used = (backend_of(partition) for partition in self._programs[name].delegates.values())
        return next(filter(None, (each.cannot_run_serialized(targets.get(each, "")) for each in used)), None)

    def _native_runner(self, name: StageName) -> str | None:
        if name == "serialized":
            return runtime.NAME
        partitions = self._programs[name].delegates.values() if name == "lowered" else ()
        return " and ".join(dict.fromkeys(backend_of(each).runs_on for each in partitions)) or None

    def _compared(self, name: StageName, outputs: list[Leaves]) -> Comparison:
        against, expected = list(self._outputs.items())[-1]
        comparison = Comparison(against, sqnr_of_outputs(expected, outputs))
        if against in ("float", "transformed") and name != "transformed":
            return comparison
        described = self._programs[against] if name == "transformed" else self._executor.exported
        precisions = list(map(precision_of, described.outputs))
        precisions += [precision_of(None)] * (len(expected[0]) - len(precisions))
        deviation = deviation_of_outputs(expected, outputs, precisions, self._tolerance)
        comparison = dataclasses.replace(comparison, deviation=deviation)
        if deviation.is_tolerated:
            return comparison
        if deviation.malformed:
            return dataclasses.replace(comparison, unlocated="the outputs cannot be compared")
        self._progress("Looking for the first layer that diverges")
        if not self._native_runner(name):
            return self._locator.between_graphs(comparison, self._programs[against], self._programs[name])
        if "edge" not in self._outputs:
            return dataclasses.replace(comparison, unlocated="the edge program does not run in PyTorch")
        return self._locator.inside_delegates(comparison, name)

    def _with_layer(self, name: StageName, failure: StageFailure) -> StageFailure:
        lacks_tool = any(backend.missing_compiler() for backend in destinations(self._record))
        if name not in ("lowered", "serialized") or "edge" not in self._record.stages or lacks_tool:
            return failure
        found = self._locator.failing_layer(name, runs=failure.during == "running")
        # Where no part of the model can be lowered, a bad option is likelier than a bad first layer.
        is_blamed = found and (found[1] or failure.site or failure.during == "running")
        return dataclasses.replace(failure, site=found[0]) if found and is_blamed else failure


def _computes_no_more(exported: Program, converted: Program) -> bool:
    if len(exported.inputs) != len(converted.inputs) or len(exported.outputs) != len(converted.outputs):
        return False
    own, known = (list(filter(nodes.computes, each.calls)) for each in (exported, converted))
    roots = {nodes.lineage(node)[:1] for node in converted.calls}
    added = Counter(map(nodes.short_name, own)) - Counter(map(nodes.short_name, known))
    return not added or all(nodes.lineage(node) and nodes.lineage(node)[:1] in roots for node in own)
