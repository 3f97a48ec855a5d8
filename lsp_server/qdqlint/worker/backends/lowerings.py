"""The lowerings of one run of a script: described as they happen, and measured at its end."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from qdqlint.report.lowering import STAGES, Lowering, Stage, StageFailure
from qdqlint.report.messages import Request
from qdqlint.worker.analysis.analysis import Analysis
from qdqlint.worker.backends.artifacts import write_artifacts
from qdqlint.worker.backends.counts import counted_stage, counts_of, delegation_of
from qdqlint.worker.backends.delegates.backend import PartitionDetails
from qdqlint.worker.backends.delegates.registry import backend_of, destinations, missing_compiler
from qdqlint.worker.backends.isolation import NativeError, UnavailableError
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.lowering_record import LoweringRecord
from qdqlint.worker.backends.pt2e_stages import pt2e_stages_of
from qdqlint.worker.backends.runtime_calls import misread_input
from qdqlint.worker.backends.stages.comparer import StageComparer
from qdqlint.worker.backends.stages.executor import StageExecutor
from qdqlint.worker.backends.stages.fault_locator import FaultLocator
from qdqlint.worker.flows.graphs.pair import GraphPair

_NOT_YET = "The run ended before the stages were compared."
_TRIAL = "A trial does not compare the stages."
_LAYOUT_UNCHECKED = "The script runs the program on another memory layout, which could not be measured: {}"
_NESTED = "Partitions inside the branches and loops of the model are not counted, and run in PyTorch."


class _LoweringAnalysis:
    """Matches one record with the conversion that it comes from, and fills in its `lowering`."""

    def __init__(self, record: LoweringRecord, analyses: Sequence[Analysis], request: Request) -> None:
        self.record = record
        self._whole = record
        """The same with the stages before ExecuTorch, where a conversion matches."""
        self._request = request
        exported = record.stages["exported"]
        latest_first = ((each, pt2e_stages_of(each.captured.quantized)) for each in reversed(analyses))
        known = {each: pt2e for each, pt2e in latest_first if pt2e}
        scores = {each: score for each, pt2e in known.items() if (score := pt2e.match_score(exported))}
        self.analysis = max(scores, key=scores.__getitem__, default=None)
        self.float_of = [] if scores else [each for each, pt2e in known.items() if pt2e.has_float(exported)]
        """The conversions of this model, latest first, if it is lowered in float."""
        self._layer_map = LayerMap(record.export)
        if self.analysis:
            pt2e = known[self.analysis]
            stages = pt2e.stages | record.stages
            self._whole = dataclasses.replace(record, stages=stages, export=pt2e.export, trained=pt2e.trained)
            if isinstance(models := self.analysis.captured.models, GraphPair):
                self._layer_map = LayerMap(pt2e.export, self.analysis.result.layers, models.groups)
        self.lowering = self._described()

    def _described(self) -> Lowering:
        record, targets = self._whole, destinations(self._whole)
        reason = _TRIAL if self._request.depth == "output" else _NOT_YET
        stages = {name: counted_stage(name, program, reason) for name, program in record.stages.items()}
        if failed := record.failed_call:
            missing = missing_compiler(record)
            site = self._layer_map.of(failed.node) if failed.node and not missing else None
            failure = StageFailure("lowering", missing or failed.message, site)
            stages[failed.stage] = Stage(
                failed.stage, failed.location, not_run="It could not be made.", failure=failure
            )
        lowered = record.stages.get("lowered")
        is_nested = lowered and any(hasattr(each, "lowered_module_0") for each in lowered.attributes.values())
        return Lowering(
            record.location,
            record.method,
            model=record.export.root_class.rpartition(".")[2],
            backend=", ".join(backend.name for backend in targets)
            or ", ".join(type(partitioner).__name__ for partitioner in record.partitioners),
            target=", ".join(filter(None, targets.values())),
            stages=tuple(stages[name] for name in STAGES if name in stages),
            delegation=delegation_of(lowered, record.reasons, self._layer_map) if lowered else None,
            tolerance=self._request.measuring.tolerance,
            notes=(_NESTED,) * bool(is_nested),
        )

    def inspect(self, number: int) -> None:
        """Asks the backends' own tools, and writes the artifacts."""
        folder, estimates = self._request.dump_dir, self._request.depth != "output"
        details = []
        for partition in self.record.partitions:
            try:
                backend = backend_of(partition)
                details.append(backend.inspect(partition, self._layer_map, estimates, bool(folder)))
            except UnavailableError as error:
                details.append(PartitionDetails(notes=[str(error)]))
        if stage := self.lowering.stage("lowered"):
            operators = counts_of(name for each in details for name in each.tosa_operators)
            dtypes = counts_of(name for each in details for name in each.tosa_dtypes)
            self._put(dataclasses.replace(stage, tosa_operators=operators, tosa_dtypes=dtypes))
        self._note(note for each in details for note in each.notes)
        self._change(estimates=tuple(each.estimate for each in details if each.estimate))
        if folder:
            try:
                self._change(artifacts=write_artifacts(folder, number, self.lowering, self._whole, details))
            except OSError as error:
                self._note([f"The artifacts could not be written: {error}"])

    def compare(self, progress: Callable[[str], None]) -> None:
        offered: Iterable[Any] = ()
        if self.analysis and isinstance(models := self.analysis.captured.models, GraphPair):
            offered = map(models.flattened, self.analysis.batches)
        executor = StageExecutor(self._whole, offered)
        self._change(batches=len(executor.batches))
        self._note(executor.notes())
        locator = FaultLocator(executor, self._layer_map, self.lowering.tolerance)
        comparer = StageComparer(executor, locator, progress)
        for stage in self.lowering.stages:
            self._put(comparer.completed(stage))

    def check_runtime_calls(self, records: Sequence[LoweringRecord]) -> None:
        try:
            self._change(misread_input=misread_input(self.record, records))
        except (NativeError, UnavailableError) as error:
            self._note([_LAYOUT_UNCHECKED.format(error)])

    def _put(self, stage: Stage) -> None:
        stages = self.lowering.stages
        self._change(stages=tuple(stage if each.name == stage.name else each for each in stages))

    def _note(self, notes: Iterable[str]) -> None:
        self._change(notes=tuple(dict.fromkeys((*self.lowering.notes, *notes))))

    def _change(self, **fields: Any) -> None:
        self.lowering = dataclasses.replace(self.lowering, **fields)


class Lowerings:
    """Keeps the run's lowerings up to date. Of a call in a loop, the last few are kept."""

    def __init__(self, request: Request, analyses: Sequence[Analysis], kept_occurrences: int) -> None:
        """`analyses` is the run's own list, which goes on growing."""
        self._request = request
        self._analyses = analyses
        self._kept_occurrences = kept_occurrences
        self._lowerings: list[_LoweringAnalysis] = []

    def extend(self, earlier: Sequence[LoweringRecord], records: Sequence[LoweringRecord]) -> None:
        """`records` take the place of `earlier`, which are the same lowerings a call before."""
        self._lowerings = [each for each in self._lowerings if each.record not in earlier]
        for record in records:
            place = record.location, record.method
            same = [each for each in self._lowerings if (each.record.location, each.record.method) == place]
            if len(same) >= self._kept_occurrences:
                self._lowerings.remove(same[0])
            self._lowerings.append(_LoweringAnalysis(record, self._analyses, self._request))

    def measurements(self, progress: Callable[[str], None]) -> Iterator[Callable[[], None]]:
        """What is left to do once the script is over, in steps between which results can be published."""
        for number, each in enumerate(self._lowerings, 1):
            progress("Inspecting the partitions")
            yield partial(each.inspect, number)
        for each in self._lowerings if self._request.depth != "output" else ():
            yield partial(each.compare, progress)
            yield partial(each.check_runtime_calls, [other.record for other in self._lowerings])

    def reported(self) -> tuple[Lowering, ...]:
        indices: dict[Analysis | None, int] = {each: index for index, each in enumerate(self._analyses)}
        deployed = {each.analysis for each in self._lowerings}

        def mistaken_for(each: _LoweringAnalysis) -> Analysis | None:
            """A float program that is lowered beside the quantized one is a baseline."""
            return each.float_of[0] if each.float_of and deployed.isdisjoint(each.float_of) else None

        return tuple(
            dataclasses.replace(
                each.lowering, run=indices.get(each.analysis), float_of_run=indices.get(mistaken_for(each))
            )
            for each in self._lowerings
        )
