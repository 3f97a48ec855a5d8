"""One run of one script: what it converts is measured, and published as it comes."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

from qdqlint.report import Failure, Location, Report, Run
from qdqlint.report.messages import Milestone, NeedsColdStart, Progress, Receipt, Request, Results
from qdqlint.worker import preload, watchdog
from qdqlint.worker.capture import listener, seeding
from qdqlint.worker.capture.dependencies import Dependencies
from qdqlint.worker.capture.script import Script, failure_of
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.channel import Channel
from qdqlint.worker.ranks import collectives, merging
from qdqlint.worker.ranks.board import Standing
from qdqlint.worker.ranks.crew import Crew, first_failure
from qdqlint.worker.ranks.will import Will

if TYPE_CHECKING:
    from qdqlint.worker.analysis import Analysis
    from qdqlint.worker.backends.lowerings import Lowerings
    from qdqlint.worker.backends.trail import Trail
    from qdqlint.worker.capture.conversion import Conversion
    from qdqlint.worker.compare.tensors import Batch
    from qdqlint.worker.ranks.gloo import LateTeam

_KEPT_OCCURRENCES = 8
_NO_QUANTIZATION = (
    "The script converted no model through a quantization API that qdqlint knows. "
    "For other ways to quantize, call `qdqlint.compare(float_model, quantized_model, inputs)`."
)


class Job:
    def __init__(self, request: Request, channel: Channel, will: Will | None = None) -> None:
        """Only a rank under torchrun has a `will`."""
        self._crew = Crew(will, channel) if will else None
        self._teams: dict[Analysis, LateTeam] = {}
        if will:  # Ranks that set no seed draw different numbers, as they do without us.
            goal = request.stop_at and request.stop_at.of_rank(will.seat.rank)
            request = dataclasses.replace(request, stop_at=goal, seed=request.seed + will.seat.rank)
        self._request = request
        self._channel = channel
        self._script = Script(request, self._check_source)
        self._dependencies = Dependencies(request.project, self._before_write)
        self._analyses: list[Analysis] = []
        self._compared: list[Run] = []
        self._lowerings: Lowerings | None = None
        self._postponed: list[Callable[[], None]] = []
        self._occurrences: Counter[Location | None] = Counter()
        self._milestone = Milestone()
        self._failure: Failure | None = None
        self._blocked_write: str | None = None
        self._started_at = time.monotonic()
        self._own_time_s = 0.0
        self._is_finishing = False

    def run(self) -> None:
        crew = self._crew
        watchdog.start(self._request, self._channel, crew.give_up if crew else None)
        faulthandler.enable(crew.crash_dump if crew else 2)  # The line of a crash is read from this.
        if crew:
            crew.start()
            if self._has_arrived():  # Another rank converts, and this one only keeps it company.
                collectives.after_joining(self._arrive)
        os.environ["QDQLINT"] = "1"
        seeding.seed_libraries(self._request.seed)
        listener.attach(self)
        self._dependencies.record()
        self._channel.send(Progress("Running the script"))
        self._failure = self._script.run() or self._failure
        self._finish()
        listener.attach(None)

    def progress(self, message: str, fraction: float | None = None) -> None:
        self._channel.send(Progress(message, fraction))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For our own work in the middle of the script, which must go on whatever happens to us."""
        from qdqlint.worker.analysis import UserCodeError, own_work

        started_at = time.monotonic()
        try:
            with listener.deaf(), own_work(), collectives.local_wrappers():
                yield
        except UserCodeError as error:
            cause = failure_of(error.__cause__ or error)
            self._failure = dataclasses.replace(
                cause, message=str(error), location=cause.location or user_location()
            )
        except Exception as error:
            message = f"qdqlint failed, through no fault of the script: {type(error).__name__}: {error}"
            self._failure = Failure("internal", message, None, traceback.format_exc())
            print(self._failure.traceback, file=sys.stderr)
        finally:
            self._own_time_s += time.monotonic() - started_at

    def converted(self, conversion: Conversion) -> None:
        from qdqlint.worker.analysis import Analysis
        from qdqlint.worker.capture.calls import watch_calls

        self._advance(conversions=self._milestone.conversions + 1)
        where = conversion.run.location
        self._occurrences[where] += 1
        if earlier := [each for each in self._analyses if each.location == where][: 1 - _KEPT_OCCURRENCES]:
            self._analyses.remove(earlier[0])
            self._teams.pop(earlier[0], None)
        with self.guarded():
            request = self._request
            team = self._crew.new_team() if self._crew else None
            analysis = Analysis(
                conversion,
                self._occurrences[where],
                request.measuring,
                request.depth,
                self.progress,
                team,
                request.memory_limit_mb,
            )
            self._analyses.append(analysis)
            if team:
                self._teams[analysis] = team

            def offer(_: object, batch: Batch) -> None:
                if kept := conversion.replayable(batch):
                    self._offer(analysis, kept)

            watch_calls(conversion.result, offer, analysis.wants_inputs)
            analysis.start()
        if self._request.until == "convert":
            self._arrive()
        self._go_on()

    def postpone(self, report: Callable[[], None]) -> None:
        self._postponed.append(report)
        self._advance()
        if self._request.until == "convert":
            self._arrive()

    def _report_postponed(self) -> None:
        """These conversions were complete when they were postponed, whatever the script has done since."""
        reached = self._milestone
        while self._postponed:
            self._postponed.pop(0)()
        self._milestone = dataclasses.replace(reached, conversions=self._milestone.conversions)

    def compared(self, run: Run) -> None:
        self._advance(conversions=self._milestone.conversions + 1)
        self._occurrences[run.location] += 1
        earlier = [each for each in self._compared if each.location == run.location]
        if len(earlier) >= _KEPT_OCCURRENCES:
            self._compared.remove(earlier[0])
        self._compared.append(dataclasses.replace(run, occurrence=self._occurrences[run.location]))
        self._go_on()

    def lowered(self, earlier: Sequence[Trail], trails: Sequence[Trail]) -> None:
        from qdqlint.worker.backends.lowerings import Lowerings

        self._advance(lowerings=self._milestone.lowerings + 1)
        with self.guarded():
            self._lowerings = self._lowerings or Lowerings(self._request, self._analyses, _KEPT_OCCURRENCES)
            self._lowerings.extend(earlier, trails)
        if any(trail.raised for trail in trails):  # The script is about to fail, or to try another way.
            return
        if self._request.until == "lowered" and any(trail.is_lowered for trail in trails):
            self._arrive()
        self._go_on()

    def _offer(self, analysis: Analysis, batch: Batch) -> None:
        is_new = False
        with self.guarded():
            is_new = analysis.offer(batch)
        if not is_new:
            return
        self._advance(inputs=self._milestone.inputs + 1)
        if not analysis.wants_inputs() and not self._crew:
            with self.guarded():
                analysis.finish()
            self._go_on()
        elif self._has_arrived():
            self._arrive()

    def _go_on(self) -> None:
        if self._has_arrived():
            self._arrive()
        self._publish()
        self.progress("Running the script")

    def _advance(self, **counts: int) -> None:
        self._milestone = Milestone(
            counts.get("conversions", self._milestone.conversions),
            counts.get("inputs", self._milestone.inputs),
            elapsed_s=time.monotonic() - self._started_at - self._own_time_s,
            written=self._dependencies.first_written,
            lowerings=counts.get("lowerings", self._milestone.lowerings),
        )

    def _has_arrived(self) -> bool:
        goal, now = self._request.stop_at, self._milestone
        return goal is not None and now.inputs >= goal.inputs and self._has_all_models(goal)

    def _has_all_models(self, goal: Milestone) -> bool:
        return self._milestone.conversions >= goal.conversions and self._milestone.lowerings >= goal.lowerings

    def _before_write(self, path: str) -> None:
        """An edit can move the milestone, and our run must not write what the user's did not."""
        goal = self._request.stop_at
        if goal is not None and goal.written is None:
            if self._is_finishing:  # The writer is a function that the settings name.
                raise PermissionError(f"a run that qdqlint starts may not write {path}")
            self._is_finishing = True
            self._report_postponed()
            if not self._has_all_models(goal):
                self._blocked_write = path
                self._publish()  # The other ranks may be unable to come to an end without this one.
            self._stop()

    def _check_source(self, source: str) -> None:
        if self._request.warm and not self._analyses and preload.steers_imports(source):
            self._channel.send(NeedsColdStart("the script sets up its own environment or import path"))
            watchdog.end_process_group()

    def _arrive(self) -> None:
        if not self._crew:
            self._stop()
        if not self._is_finishing:
            self._crew.pause(self._stop)

    def _stop(self) -> NoReturn:
        self._finish()
        watchdog.end_process_group()

    def _finish(self) -> None:
        self._is_finishing = True
        self._report_postponed()
        analyses, lowerings = self._analyses, self._lowerings
        if self._crew:
            self.progress("Waiting for the other ranks")
            analyses, lowerings = self._meet(self._crew)
        for analysis in analyses:
            self._with_team(analysis, analysis.finish)
        if self._request.depth == "candidates":
            self._publish(together=True)
            for analysis in analyses:
                self._with_team(analysis, analysis.add_candidates)
        for measure in lowerings.measurements(self.progress) if lowerings else ():
            if not self._crew:
                self._publish()
            with self.guarded():
                measure()
        self._publish(together=True, final=True)

    def _meet(self, crew: Crew) -> tuple[list[Analysis], Lowerings | None]:
        """What is left for this rank to measure, in an order that all ranks share."""
        analyses = {merging.key_of(analysis.run): analysis for analysis in self._analyses}
        keys = sorted(analyses)
        standings = crew.muster(Standing("done", tuple(keys), bool(self._lowerings), self._failure))
        self._failure = first_failure(standings)
        for key in keys:
            members = [rank for rank, each in enumerate(standings) if key in each.conversions]
            self._teams[analyses[key]].form(crew.group(members))
        is_lowered_by_another = any(each.has_lowerings for each in standings[: crew.seat.rank])
        return [analyses[key] for key in keys], None if is_lowered_by_another else self._lowerings

    def _with_team(self, analysis: Analysis, work: Callable[[], None]) -> None:
        earlier = self._failure
        with self.guarded():
            work()
        if self._crew and self._failure and self._failure is not earlier and self._teams[analysis].size > 1:
            self._publish()
            self._crew.fail_together(self._failure)

    def _publish(self, together: bool = False, final: bool = False) -> None:
        """`together` says that every rank is here, and that the analyses are merged."""
        crew = self._crew
        report = Report(self._script.path, failure=self._failure, sources=self._script.sources)
        if crew and not together:  # A rank has no figures before the merge.
            merged = (analysis.run for analysis in self._analyses if analysis.run.inputs.batches)
            report = dataclasses.replace(report, runs=tuple(merged))
        else:
            compared = [merging.unmerged(run, crew.seat) if crew else run for run in self._compared]
            runs = (*(analysis.run for analysis in self._analyses), *compared)
            lowerings = self._lowerings.reported() if self._lowerings else ()
            report = dataclasses.replace(report, runs=runs, lowerings=lowerings)
        report = dataclasses.replace(report, is_partial=not final or self._request.until != "end")
        receipt = Receipt(
            self._dependencies.files(),
            self._dependencies.environment,
            preload.library_modules() if final else (),
            self._milestone,
            self._blocked_write,
        )
        if crew and together:
            report, receipt = merging.merged(crew.gather((report, receipt)))
        if final and not (report.has_results or report.failure):
            report = dataclasses.replace(report, failure=Failure("no quantization", _NO_QUANTIZATION))
        self._channel.send(Results(report, receipt, final))
        if crew and final:
            crew.leave()
