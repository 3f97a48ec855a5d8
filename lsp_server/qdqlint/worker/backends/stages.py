"""Runs each stage of a trail that can run here, and compares it with the one before."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from qdqlint.report.lowering import Comparison, Stage, StageFailure, StageName, Tolerance
from qdqlint.worker.backends import nodes, runtime
from qdqlint.worker.backends.bench import Bench, fitting_batches, starting_state
from qdqlint.worker.backends.cuts import precision_of
from qdqlint.worker.backends.deviation import deviation_of_outputs, sqnr_of_outputs
from qdqlint.worker.backends.isolation import NativeError, UnavailableError, isolated
from qdqlint.worker.backends.program import Leaves, NodeError, Program
from qdqlint.worker.backends.registry import backend_of, destinations
from qdqlint.worker.backends.search import Search
from qdqlint.worker.backends.sites import Sites
from qdqlint.worker.backends.trail import Step, Trail
from qdqlint.worker.flows.graphs import ops

_NO_INPUTS = "The program has no example inputs, and the script gave the model none that fit it."
_TRAINED = "The model has been trained since."
_WRAPPED = "The script exports this model as a part of a larger one."
_RANDOM = "The model draws random numbers, and the runtime would draw other ones."


class StageRun:
    def __init__(
        self,
        trail: Trail,
        steps: Mapping[StageName, Step],
        trained: bool,
        offered: Iterator[Leaves],
        sites: Sites,
        tolerance: Tolerance,
    ) -> None:
        self._trail = trail
        self._programs = {name: step.program for name, step in steps.items()}
        self._trained = trained
        self._sites = sites
        self._tolerance = tolerance
        self._outputs: dict[StageName, list[Leaves]] = {}
        state, self._zeroed = starting_state(trail, list(self._programs.values()))
        self._bench = Bench(self._programs["exported"], fitting_batches(trail, offered, bool(state)), state)
        self._search = Search(trail, self._bench, sites, tolerance)

    @property
    def batches(self) -> int:
        return len(self._bench.batches)

    def notes(self) -> list[str]:
        names = ", ".join(f"`{name}`" for name in self._zeroed)
        note = (
            f"The .pte does not hold the first value of {names}, so every stage starts with zeros there. "
            "ExecuTorch's `InitializedMutableBufferPass` would store it."
        )
        return [note] * bool(names)

    def completed(self, stage: Stage, progress: Callable[[str], None]) -> Stage:
        """Takes the stages in order."""
        if stage.failure:
            progress("Looking for the layer that cannot be lowered")
            return dataclasses.replace(stage, failure=self._placed(stage.name, stage.failure))
        if obstacle := self._obstacle(stage.name):
            return dataclasses.replace(stage, not_run=obstacle)
        progress(f"Running the {stage.name} stage")
        program, runs_on = self._programs[stage.name], self._native_runner(stage.name)
        try:
            if runs_on:
                outputs = isolated(partial(self._bench.natively, self._trail, stage.name))
            else:
                outputs = self._bench.in_pytorch(program)
        except UnavailableError as error:
            return dataclasses.replace(stage, not_run=str(error))
        except NodeError as error:
            # PyTorch is only our stand-in here: an op may exist for the device alone.
            (node,) = (node for node in program.graph.nodes if node.name == error.node_name)
            if isinstance(error.__cause__, NotImplementedError):
                return dataclasses.replace(stage, not_run=f"PyTorch cannot run {nodes.operator_name(node)}.")
            failure = StageFailure("running", str(error).partition("\n")[0], self._sites.of(node))
            return dataclasses.replace(stage, not_run="It failed in PyTorch.", failure=failure)
        except NativeError as error:
            progress("Looking for the layer that fails")
            failure = self._placed(stage.name, StageFailure("running", str(error)))
            return dataclasses.replace(stage, not_run=f"It failed on {runs_on}.", failure=failure)

        outputs = self._bench.real_outputs(outputs)
        comparison = self._compared(stage.name, outputs, progress) if self._outputs else None
        floats = self._outputs.get("float")
        self._outputs[stage.name] = outputs
        return dataclasses.replace(
            stage,
            ran_on=runs_on or "PyTorch",
            comparison=comparison,
            float_sqnr_db=sqnr_of_outputs(floats, outputs) if floats else None,
            not_run=None,
        )

    def _obstacle(self, name: StageName) -> str | None:
        if not self._bench.batches:
            return _NO_INPUTS
        if name in ("float", "transformed") and self._trained:
            return _TRAINED
        if name not in self._trail.steps and not _does_no_more(
            self._bench.exported, self._programs["quantized"]
        ):
            return _WRAPPED
        if name != "serialized":
            return None
        if any(map(ops.is_random, self._bench.exported.calls)):
            return _RANDOM
        targets = destinations(self._trail)
        used = (backend_of(partition.backend_id) for partition in self._programs[name].delegates.values())
        return next(filter(None, (each.cannot_run_serialized(targets.get(each, "")) for each in used)), None)

    def _native_runner(self, name: StageName) -> str | None:
        if name == "serialized":
            return runtime.NAME
        partitions = self._programs[name].delegates.values() if name == "lowered" else ()
        return " and ".join(dict.fromkeys(backend_of(each.backend_id).runs_on for each in partitions)) or None

    def _compared(
        self, name: StageName, outputs: list[Leaves], progress: Callable[[str], None]
    ) -> Comparison:
        against, expected = list(self._outputs.items())[-1]
        comparison = Comparison(against, sqnr_of_outputs(expected, outputs))
        if against in ("float", "transformed") and name != "transformed":
            return comparison
        described = self._programs[against] if name == "transformed" else self._bench.exported
        precisions = list(map(precision_of, described.outputs))
        precisions += [precision_of(None)] * (len(expected[0]) - len(precisions))
        deviation = deviation_of_outputs(expected, outputs, precisions, self._tolerance)
        comparison = dataclasses.replace(comparison, deviation=deviation)
        if deviation.is_tolerated:
            return comparison
        if deviation.malformed:
            return dataclasses.replace(comparison, unlocated="the outputs cannot be compared")
        progress("Looking for the first layer that diverges")
        if not self._native_runner(name):
            return self._search.between_graphs(comparison, self._programs[against], self._programs[name])
        if "edge" not in self._outputs:
            return dataclasses.replace(comparison, unlocated="the edge program does not run in PyTorch")
        return self._search.inside_delegates(comparison, name)

    def _placed(self, name: StageName, failure: StageFailure) -> StageFailure:
        lacks_tool = any(backend.missing_compiler() for backend in destinations(self._trail))
        if name not in ("lowered", "serialized") or "edge" not in self._trail.steps or lacks_tool:
            return failure
        found = self._search.failing_layer(name, runs=failure.during == "running")
        # Where no part of the model can be lowered, a bad option is likelier than a bad first layer.
        is_blamed = found and (found[1] or failure.site or failure.during == "running")
        return dataclasses.replace(failure, site=found[0]) if found and is_blamed else failure


def _does_no_more(exported: Program, converted: Program) -> bool:
    if len(exported.inputs) != len(converted.inputs) or len(exported.outputs) != len(converted.outputs):
        return False
    own, known = (list(filter(nodes.computes, each.calls)) for each in (exported, converted))
    roots = {nodes.lineage(node)[:1] for node in converted.calls}
    added = Counter(map(nodes.short_name, own)) - Counter(map(nodes.short_name, known))
    return not added or all(nodes.lineage(node) and nodes.lineage(node)[:1] in roots for node in own)
