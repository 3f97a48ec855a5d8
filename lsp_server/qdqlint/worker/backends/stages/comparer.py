"""Runs each stage of a lowering that can run here, and compares it with the one before."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable
from functools import partial

from qdqlint.report.lowering import Stage, StageComparison, StageFailure, StageName
from qdqlint.worker.backends import nodes, runtime
from qdqlint.worker.backends.delegates.registry import backend_of, destinations
from qdqlint.worker.backends.isolation import NativeError, UnavailableError, isolated
from qdqlint.worker.backends.program import Leaves, NodeError, Program
from qdqlint.worker.backends.stages.deviation import deviation_of_outputs, sqnr_of_outputs
from qdqlint.worker.backends.stages.executor import StageExecutor
from qdqlint.worker.backends.stages.fault_locator import FaultLocator
from qdqlint.worker.flows.graphs import ops

_NO_INPUTS = "The program has no example inputs, and the script gave the model none that fit it."
_TRAINED = "The model has been trained since."
_WRAPPED = "The script exports this model as a part of a larger one."
_RANDOM = "The model draws random numbers, and the runtime would draw other ones."


@dataclasses.dataclass(frozen=True)
class StageComparer:
    """Fills in the stages of one lowering with their comparisons, or with why they were not run."""

    executor: StageExecutor
    locator: FaultLocator
    progress: Callable[[str], None]
    _outputs: dict[StageName, list[Leaves]] = dataclasses.field(default_factory=dict)
    """Of the stages that have run so far."""

    def completed(self, stage: Stage) -> Stage:
        """Must be given the stages in order."""
        if stage.failure:
            self.progress("Looking for the layer that cannot be lowered")
            return dataclasses.replace(stage, failure=self.locator.failing_layer(stage.name, stage.failure))
        if reason := self._why_not_run(stage.name):
            return dataclasses.replace(stage, not_run=reason)
        self.progress(f"Running the {stage.name} stage")
        runs_on = self._native_runner(stage.name)
        try:
            if runs_on:
                stored = isolated(partial(self.executor.natively, self.executor.record, stage.name))
                outputs = self.executor.real_outputs(stored)
            else:
                outputs = self.executor.in_pytorch(self.executor.programs[stage.name])
        except UnavailableError as error:
            return dataclasses.replace(stage, not_run=str(error))
        except NodeError as error:
            # PyTorch is only our stand-in here: an op may exist for the device alone.
            node = error.node
            if isinstance(error.__cause__, NotImplementedError):
                return dataclasses.replace(stage, not_run=f"PyTorch cannot run {nodes.operator_name(node)}.")
            failure = StageFailure("running", str(error).partition("\n")[0], self.locator.layer_map.of(node))
            return dataclasses.replace(stage, not_run="It failed in PyTorch.", failure=failure)
        except NativeError as error:
            self.progress("Looking for the layer that fails")
            failure = self.locator.failing_layer(stage.name, StageFailure("running", str(error)))
            return dataclasses.replace(stage, not_run=f"It failed on {runs_on}.", failure=failure)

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
        if not self.executor.batches:
            return _NO_INPUTS
        if name in ("float", "transformed") and self.executor.record.trained:
            return _TRAINED
        is_pt2e = name in ("float", "transformed", "quantized")
        if is_pt2e and not _computes_no_more(self.executor.exported, self.executor.programs["quantized"]):
            return _WRAPPED
        if name != "serialized":
            return None
        if any(map(ops.is_random, self.executor.exported.calls)):
            return _RANDOM
        targets = destinations(self.executor.record)
        used = (backend_of(partition) for partition in self.executor.programs[name].delegates.values())
        return next(filter(None, (each.cannot_run_serialized(targets.get(each, "")) for each in used)), None)

    def _native_runner(self, name: StageName) -> str | None:
        if name == "serialized":
            return runtime.NAME
        partitions = self.executor.programs[name].delegates.values() if name == "lowered" else ()
        return " and ".join(dict.fromkeys(backend_of(each).runs_on for each in partitions)) or None

    def _compared(self, name: StageName, outputs: list[Leaves]) -> StageComparison:
        against, expected = list(self._outputs.items())[-1]
        comparison = StageComparison(against, sqnr_of_outputs(expected, outputs))
        if against in ("float", "transformed") and name != "transformed":
            return comparison
        described = self.executor.programs[against] if name == "transformed" else self.executor.exported
        deviation = deviation_of_outputs(described, expected, outputs, self.locator.tolerance)
        comparison = dataclasses.replace(comparison, deviation=deviation)
        if deviation.is_tolerated:
            return comparison
        if deviation.malformed:
            return dataclasses.replace(comparison, unlocated="the outputs cannot be compared")
        self.progress("Looking for the first layer that diverges")
        if not self._native_runner(name):
            return self.locator.between_graphs(comparison, name)
        if "edge" not in self._outputs:
            return dataclasses.replace(comparison, unlocated="the edge program does not run in PyTorch")
        return self.locator.inside_delegates(comparison, name)


def _computes_no_more(exported: Program, converted: Program) -> bool:
    if len(exported.inputs) != len(converted.inputs) or len(exported.outputs) != len(converted.outputs):
        return False
    own, known = (list(filter(nodes.computes, each.calls)) for each in (exported, converted))
    roots = {nodes.lineage(node)[:1] for node in converted.calls}
    added = Counter(map(nodes.short_name, own)) - Counter(map(nodes.short_name, known))
    return not added or all(nodes.lineage(node) and nodes.lineage(node)[:1] in roots for node in own)
