"""The lowerings of one run of a script: described as they happen, and measured at its end."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from qdqlint.report.lowering import STAGES, Lowering, Stage, StageFailure, StageName
from qdqlint.report.messages import Request
from qdqlint.worker.backends import dump
from qdqlint.worker.backends.backend import Contents
from qdqlint.worker.backends.counts import counted_stage, tally
from qdqlint.worker.backends.delegation import delegation_of
from qdqlint.worker.backends.history import History, history_of
from qdqlint.worker.backends.isolation import UnavailableError
from qdqlint.worker.backends.program import Leaves
from qdqlint.worker.backends.registry import backend_of, destinations
from qdqlint.worker.backends.sites import Sites
from qdqlint.worker.backends.stages import StageRun
from qdqlint.worker.backends.trail import Step, Trail
from qdqlint.worker.flows.graphs.pair import GraphPair

if TYPE_CHECKING:
    from qdqlint.worker.analysis.analysis import Analysis

_NOT_YET = "The run ended before the stages were compared."
_TRIAL = "A trial does not compare the stages."
_NESTED = "Partitions inside the branches and loops of the model are not counted, and run in PyTorch."


class _Followed:
    """One trail, with the conversion that it comes from."""

    def __init__(self, trail: Trail, analyses: Sequence[Analysis], request: Request) -> None:
        self.trail = trail
        self._request = request
        exported = trail.steps["exported"].program
        known = [
            (each, history) for each in reversed(analyses) if (history := history_of(each.captured.quantized))
        ]
        holding = (pair for pair in known if pair[1].likeness(exported))
        source = max(holding, key=lambda pair: pair[1].likeness(exported), default=None)
        floats = [] if source else [each for each, history in known if history.has_float(exported)]
        self.analysis = source[0] if source else None
        self.float_of = floats
        """The conversions of this model, latest first, if it is lowered in float."""
        self._history: History | None = source[1] if source else None
        self._steps: dict[StageName, Step] = (self._history.steps if self._history else {}) | trail.steps
        self._sites = Sites(trail.export)
        if source and isinstance(models := source[0].captured.models, GraphPair):
            self._sites = Sites(source[1].export, source[0].result.layers, models.groups)
        self.lowering = self._described()

    def _described(self) -> Lowering:
        trail, targets = self.trail, destinations(self.trail)
        reason = _TRIAL if self._request.depth == "output" else _NOT_YET
        stages = {
            name: dataclasses.replace(counted_stage(name, step), not_run=reason)
            for name, step in self._steps.items()
        }
        if raised := trail.raised:
            missing = next(filter(None, (backend.missing_compiler() for backend in targets)), None)
            site = self._sites.of(raised.node) if raised.node and not missing else None
            failure = StageFailure("lowering", missing or raised.message, site)
            stages[raised.stage] = Stage(
                raised.stage, raised.location, not_run="It could not be made.", failure=failure
            )
        lowered = trail.program("lowered")
        is_nested = lowered and any(
            hasattr(module, "lowered_module_0") for module in lowered.attributes.values()
        )
        export = self._history.export if self._history else trail.export
        return Lowering(
            trail.location,
            trail.method,
            model=export.root_class.rpartition(".")[2],
            backend=", ".join(backend.name for backend in targets)
            or ", ".join(type(partitioner).__name__ for partitioner in trail.partitioners),
            target=", ".join(filter(None, targets.values())),
            stages=tuple(stages[name] for name in STAGES if name in stages),
            delegation=delegation_of(lowered, trail.reasons, self._sites) if lowered else None,
            tolerance=self._request.measuring.tolerance,
            notes=(_NESTED,) * bool(is_nested),
        )

    def inspect(self, number: int) -> None:
        """Asks the backends' own tools, and writes the artifacts."""
        lowered, folder = self.trail.program("lowered"), self._request.dump_dir
        contents = []
        for partition in lowered.delegates.values() if lowered else ():
            backend = backend_of(partition.backend_id)
            try:
                contents.append(
                    backend.inspect(partition, self._sites, self._request.depth != "output", bool(folder))
                )
            except UnavailableError as error:
                contents.append(Contents(notes=[str(error)]))
        if stage := self.lowering.stage("lowered"):
            operators = tally(name for each in contents for name in each.tosa_operators)
            dtypes = tally(name for each in contents for name in each.tosa_dtypes)
            self._put(dataclasses.replace(stage, tosa_operators=operators, tosa_dtypes=dtypes))
        self._note([note for each in contents for note in each.notes])
        estimates = tuple(each.estimate for each in contents if each.estimate)
        self.lowering = dataclasses.replace(self.lowering, estimates=estimates)
        if folder:
            try:
                paths = dump.write(
                    folder, number, self.lowering, dump.artifacts_of(self.trail, self._steps, contents)
                )
                self.lowering = dataclasses.replace(self.lowering, artifacts=paths)
            except OSError as error:
                self._note([f"The artifacts could not be written: {error}"])

    def compare(self, progress: Callable[[str], None]) -> None:
        trained = bool(self._history and self._history.trained)
        run = StageRun(
            self.trail, self._steps, trained, self._batches(), self._sites, self.lowering.tolerance
        )
        self.lowering = dataclasses.replace(self.lowering, batches=run.batches)
        self._note(run.notes())
        for stage in self.lowering.stages:
            self._put(run.completed(stage, progress))

    def _batches(self) -> Iterator[Leaves]:
        if self.analysis and isinstance(models := self.analysis.captured.models, GraphPair):
            yield from map(models.flattened, self.analysis.batches)

    def _put(self, stage: Stage) -> None:
        stages = tuple(stage if each.name == stage.name else each for each in self.lowering.stages)
        self.lowering = dataclasses.replace(self.lowering, stages=stages)

    def _note(self, notes: Sequence[str]) -> None:
        self.lowering = dataclasses.replace(
            self.lowering, notes=tuple(dict.fromkeys((*self.lowering.notes, *notes)))
        )


class Lowerings:
    def __init__(self, request: Request, analyses: Sequence[Analysis], kept_occurrences: int) -> None:
        """`analyses` is the job's own list, which goes on growing."""
        self._request = request
        self._analyses = analyses
        self._kept_occurrences = kept_occurrences
        self._followed: list[_Followed] = []

    def extend(self, earlier: Sequence[Trail], trails: Sequence[Trail]) -> None:
        self._followed = [each for each in self._followed if each.trail not in earlier]
        for trail in trails:
            place = trail.location, trail.method
            same = [each for each in self._followed if (each.trail.location, each.trail.method) == place]
            if len(same) >= self._kept_occurrences:
                self._followed.remove(same[0])
            self._followed.append(_Followed(trail, self._analyses, self._request))

    def measurements(self, progress: Callable[[str], None]) -> Iterator[Callable[[], None]]:
        """What is left to do once the script is over, in steps between which results can be published."""
        for number, each in enumerate(self._followed, 1):
            progress("Inspecting the partitions")
            yield partial(each.inspect, number)
        for each in self._followed if self._request.depth != "output" else ():
            yield partial(each.compare, progress)

    def reported(self) -> tuple[Lowering, ...]:
        indices: dict[Analysis | None, int] = {
            analysis: index for index, analysis in enumerate(self._analyses)
        }
        deployed = {each.analysis for each in self._followed}

        def mistaken_for(each: _Followed) -> Analysis | None:
            """A float program that is lowered beside the quantized one is a baseline."""
            return each.float_of[0] if each.float_of and deployed.isdisjoint(each.float_of) else None

        return tuple(
            dataclasses.replace(
                each.lowering, run=indices.get(each.analysis), float_of_run=indices.get(mistaken_for(each))
            )
            for each in self._followed
        )
