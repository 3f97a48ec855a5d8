"""One run of one script: what it converts is measured, and published as it comes."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import faulthandler
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Concatenate, NoReturn, ParamSpec

from qdqlint.report import Conversion, Failure, Report
from qdqlint.report.crashes import describe_death
from qdqlint.report.messages import Aborted, Milestone, Progress, Request, Results
from qdqlint.worker import capture
from qdqlint.worker.capture import descriptors, gaps, listening, patching, run_state, seeding
from qdqlint.worker.capture.script import Script
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.process import host, preload, watchdog
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.crash_recorder import CrashRecorder
from qdqlint.worker.process.steering import SteeringWatcher
from qdqlint.worker.protection.file_access import FileAccess
from qdqlint.worker.ranks import collectives, merging
from qdqlint.worker.ranks.coordinator import RankCoordinator
from qdqlint.worker.ranks.death_notifier import RankDeathNotifier
from qdqlint.worker.run.guard import Guard
from qdqlint.worker.run.results import RunResults

if TYPE_CHECKING:
    from qdqlint.worker.analysis.analysis import Analysis
    from qdqlint.worker.backends.trail import Trail
    from qdqlint.worker.capture.conversion import CapturedConversion
    from qdqlint.worker.compare.tensors import Batch

_NO_QUANTIZATION = (
    "The script converted no model through a quantization API that qdqlint knows. "
    "For other ways to quantize, call `qdqlint.compare(float_model, quantized_model, inputs)`."
)

P = ParamSpec("P")


def _in_turn(method: Callable[Concatenate[ScriptRun, P], None]) -> Callable[Concatenate[ScriptRun, P], None]:
    """For what any of the script's threads may call."""

    def waiting(run: ScriptRun, /, *args: P.args, **kwargs: P.kwargs) -> None:
        with run._guard.turn():
            method(run, *args, **kwargs)

    return waiting


class ScriptRun:
    """Runs the script, and is the `Listener` that the wrappers report to."""

    def __init__(
        self,
        request: Request,
        channel: Channel,
        recorder: CrashRecorder | None = None,
        notifier: RankDeathNotifier | None = None,
    ) -> None:
        """Only a supervised run has a `recorder`, and only a rank under torchrun a `notifier`."""
        run_state.begin_run()
        self._files = FileAccess(request)
        self._coordinator = RankCoordinator(notifier, channel) if notifier else None
        if notifier:  # Ranks that set no seed draw different numbers, as they do without us.
            goal = request.stop_at and request.stop_at.of_rank(notifier.identity.rank)
            request = dataclasses.replace(request, stop_at=goal, seed=request.seed + notifier.identity.rank)
        self._request = request
        self._channel = channel
        self._script = Script(request, self._before_running, self._files.explain)
        self._steering = SteeringWatcher(request, lambda: not self._results.analyses)
        self._recorder = recorder
        self._guard = Guard(recorder)
        self._pid = os.getpid()
        self._results = RunResults(request, self._coordinator)
        self._postponed: list[Callable[[], None]] = []
        self._milestone = Milestone()
        self._started_at = time.monotonic()
        self._is_finishing = False
        self._published: Results | None = None

    def run(self) -> None:
        coordinator = self._coordinator
        self._take_precautions()
        if coordinator:
            coordinator.start()
            if self._has_arrived():  # Another rank converts, and this one only keeps it company.
                collectives.after_joining(self._arrive)
        os.environ["QDQLINT"] = "1"
        seeding.seed_libraries(self._request.seed)
        listening.attach(self)
        self._files.start()
        self._steering.start()
        atexit.register(self._publish_late_writes)  # Before the script's handlers, so it runs after them.
        self._channel.send(Progress("Running the script"))
        failure = self._script.run()
        with self._guard.turn():
            self._guard.note(failure)
            if self._request.stop_at or self._request.is_protected:  # Its exit handlers might upload.
                self._stop()
            self._finish()
        listening.attach(None)

    def _before_running(self, path: str, source: str) -> None:
        self._steering.note_files(self._script.sources)
        self._files.check_source(path, source)

    def _take_precautions(self) -> None:
        """Where a supervisor can do it all, the script meets no thread of ours."""
        if self._recorder:
            self._recorder.start()
        else:
            faulthandler.enable(2)  # The session reads the line of a crash from this.
        if not self._recorder or not host.can_follow_descendants():
            watchdog.end_on_cancel(self._channel)
        if self._coordinator or not self._recorder:
            watchdog.hold_limits(
                self._request, self._coordinator.give_up if self._coordinator else self._abort
            )
        descriptors.reserve(self._channel.incoming, self._channel.outgoing)
        descriptors.shield()
        self._real_exit, os._exit = os._exit, self._exit

    def _abort(self, failure: Failure) -> NoReturn:
        self._channel.send(Aborted(failure))
        host.end_process_group()

    def _exit(self, status: int) -> NoReturn:
        """Scripts end with `os._exit(0)` to get past a library that hangs on exit."""
        if os.getpid() != self._pid or not capture.listener() or self._is_finishing:
            self._real_exit(status)
        with self._guard.turn():
            if status or not (self._milestone.conversions or self._milestone.lowerings or self._postponed):
                self._guard.note(Failure("crashed", describe_death(status & 0xFF), user_location()))
            self._stop()

    @_in_turn
    def progress(self, message: str, fraction: float | None = None) -> None:
        self._channel.send(Progress(message, fraction))

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        return self._guard.measuring()

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return self._guard.recording()

    @_in_turn
    def converted(self, captured: CapturedConversion) -> None:
        from qdqlint.worker.capture.calls import watch_calls

        self._advance(conversions=self._milestone.conversions + 1)
        with self.guarded():
            analysis = self._results.add_conversion(captured, self.progress)

            def offer(_: object, batch: Batch) -> None:
                if kept := captured.replayable(batch):
                    self._offer(analysis, kept)

            watch_calls(captured.quantized, offer, analysis.wants_inputs)
            analysis.start()
        if self._request.until == "convert":
            self._arrive()
        self._go_on()

    @_in_turn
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

    @_in_turn
    def compared(self, conversion: Conversion) -> None:
        self._advance(conversions=self._milestone.conversions + 1)
        self._results.add_comparison(conversion)
        self._go_on()

    @_in_turn
    def lowered(self, earlier: Sequence[Trail], trails: Sequence[Trail]) -> None:
        self._advance(lowerings=self._milestone.lowerings + 1)
        with self.guarded():
            self._results.add_lowering(earlier, trails)
        if any(trail.raised for trail in trails):  # The script is about to fail, or to try another way.
            return
        if self._request.until == "lowered" and any(trail.is_lowered for trail in trails):
            self._arrive()
        self._go_on()

    @_in_turn
    def _offer(self, analysis: Analysis, batch: Batch) -> None:
        is_new = False
        with self.recording():
            is_new = analysis.wants_inputs() and analysis.offer(batch)
        if not is_new:
            return
        self._advance(inputs=self._milestone.inputs + 1)
        # Threads would run the model, and draw random numbers, in the middle of our passes.
        is_alone = threading.current_thread() is threading.main_thread()
        if not analysis.wants_inputs() and not self._coordinator and is_alone:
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
            elapsed_s=time.monotonic() - self._started_at - self._guard.time_s,
            lowerings=counts.get("lowerings", self._milestone.lowerings),
            programs=self._files.programs,
        )

    def _has_arrived(self) -> bool:
        goal, now = self._request.stop_at, self._milestone
        return goal is not None and now.inputs >= goal.inputs and self._has_all_models(goal)

    def _has_all_models(self, goal: Milestone) -> bool:
        return self._milestone.conversions >= goal.conversions and self._milestone.lowerings >= goal.lowerings

    def _arrive(self) -> None:
        if not self._coordinator:
            self._stop()
        if not self._is_finishing:
            self._coordinator.pause(self._stop)

    def _stop(self) -> NoReturn:
        self._finish()
        host.end_process_group()

    def _finish(self) -> None:
        self._is_finishing = True
        self._report_postponed()
        analyses, lowerings = self._results.analyses, self._results.lowerings
        if self._coordinator:
            self.progress("Waiting for the other ranks")
            analyses, lowerings, self._guard.failure = self._results.meet(
                self._coordinator, self._guard.failure
            )
        for analysis in analyses:
            self._with_ranks(analysis, analysis.finish)
        if self._request.depth == "candidates":
            self._publish(together=True)
            for analysis in analyses:
                self._with_ranks(analysis, analysis.add_candidates)
        for measure in lowerings.measurements(self.progress) if lowerings else ():
            if not self._coordinator:
                self._publish()
            with self.guarded():
                measure()
        self._publish(together=True, final=True)

    def _with_ranks(self, analysis: Analysis, work: Callable[[], None]) -> None:
        earlier = self._guard.failure
        with self.guarded():
            work()
        failure = self._guard.failure
        if self._coordinator and failure and failure is not earlier and self._results.is_shared(analysis):
            self._publish()
            self._coordinator.fail_together(failure)

    def _publish(self, together: bool = False, final: bool = False) -> None:
        """`together` says that every rank is here, and that the analyses are merged."""
        coordinator = self._coordinator
        self._steering.check_path()
        failure = self._steering.failure or self._guard.failure
        report = Report(self._script.path, failure=failure, sources=self._script.sources)
        report = self._results.added_to(report, together)
        report = dataclasses.replace(report, is_partial=not final or self._request.until != "end")
        metadata = dataclasses.replace(
            self._files.metadata(list(self._script.sources.values())),
            libraries=preload.library_modules() if final else (),
            milestone=self._milestone,
            setup=self._steering.setup,
        )
        if coordinator and together:
            report, metadata = merging.merged(coordinator.gather((report, metadata)))
        report = gaps.disclosed(report, final, patching.missing_modules())
        if final and not (report.has_results or report.failure):
            failure = self._script.thread_failure or Failure("no quantization", _NO_QUANTIZATION)
            report = dataclasses.replace(report, failure=failure)
        self._published = Results(report, metadata, final)
        self._channel.send(self._published)
        if coordinator and final:
            coordinator.leave()

    def _publish_late_writes(self) -> None:
        """What the script's exit handlers wrote is its output too."""
        if (results := self._published) and os.getpid() == self._pid and not self._coordinator:
            writes = self._files.metadata(()).writes
            if writes != results.metadata.writes:
                metadata = dataclasses.replace(results.metadata, writes=writes)
                self._channel.send(dataclasses.replace(results, metadata=metadata))
