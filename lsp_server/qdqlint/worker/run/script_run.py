"""One run of one script: what happens when it converts, calls or lowers a model, and when it stops."""

from __future__ import annotations

import atexit
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from qdqlint.report import Conversion, Failure, Location
from qdqlint.report.crashes import describe_death
from qdqlint.report.messages import Milestone, Request
from qdqlint.worker import capture
from qdqlint.worker.capture import descriptors, listening, seeding
from qdqlint.worker.capture.script import UserScript
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.process import host, watchdog
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.crash_recorder import CrashRecorder
from qdqlint.worker.process.import_freezing import ImportFreezer
from qdqlint.worker.process.import_setup import ImportSetupWatcher
from qdqlint.worker.protection.file_access import FileAccess
from qdqlint.worker.ranks import collectives
from qdqlint.worker.ranks.coordinator import RankCoordinator
from qdqlint.worker.ranks.death_notifier import RankDeathNotifier
from qdqlint.worker.run.fault_guard import FaultGuard
from qdqlint.worker.run.publisher import Publisher
from qdqlint.worker.run.results import RunResults

if TYPE_CHECKING:
    from qdqlint.worker.analysis.analysis import Analysis
    from qdqlint.worker.backends.lowering_record import LoweringRecord
    from qdqlint.worker.capture.conversion import CapturedConversion
    from qdqlint.worker.compare.tensors import Batch


class ScriptRun:
    """Runs the script, and is the `Listener` that the wrappers report to, from any of the script's threads.

    Only a supervised run has a `recorder`, and only a rank under torchrun a `notifier`.
    """

    def __init__(
        self,
        request: Request,
        channel: Channel,
        recorder: CrashRecorder | None = None,
        notifier: RankDeathNotifier | None = None,
    ) -> None:
        self._files = files = FileAccess(request)
        self._coordinator = RankCoordinator(notifier, channel) if notifier else None
        if notifier:  # Ranks that set no seed draw different numbers, as they do without us.
            goal = request.stop_at and request.stop_at.of_rank(notifier.identity.rank)
            request = dataclasses.replace(request, stop_at=goal, seed=request.seed + notifier.identity.rank)
        self._request = request
        self._channel = channel
        self._recorder = recorder
        self._guard = guard = FaultGuard(recorder)
        self._script = UserScript(request, self._before_running, files.explain)
        self._results = results = RunResults(request, self._coordinator)
        self._import_setup = ImportSetupWatcher(request, lambda: not results.analyses)
        self._import_freezer = ImportFreezer()
        self._publisher = Publisher(request, channel, self._script, self._import_setup, files, guard, results)
        self.progress = self._publisher.progress  # This and the next two are part of the `Listener`.
        self.guarded, self.recording = guard.measuring, guard.recording
        self._started_at = time.monotonic()
        self._pid = os.getpid()
        self._postponed: list[Callable[[], None]] = []
        self._uses = 0
        self._is_finishing = False

    def run(self) -> None:
        request, coordinator = self._request, self._coordinator
        abort_ranks = coordinator.abort_at_limit if coordinator else None
        watchdog.start(request, self._channel, self._recorder, abort_ranks)
        descriptors.keep_open(self._channel.incoming, self._channel.outgoing)
        self._real_exit, os._exit = os._exit, self._exit
        if coordinator:
            coordinator.start()
            if self._is_at_milestone:  # Another rank converts, and needs this one only to join it.
                collectives.after_joining(self._stop_with_ranks)
        os.environ["QDQLINT"] = "1"
        seeding.seed_libraries(request.seed)
        listening.attach(self)
        self._files.start()
        self._import_setup.start()
        atexit.register(self._publisher.publish_late_writes)  # Before the script's, so it runs after them.
        self.progress("Running the script")
        failure = self._script.run()
        with self._guard.locked():
            self._guard.add_script_failure(failure)
            if request.stop_at or request.is_protected:  # Its exit handlers might upload.
                self._stop()
            self._finish()
        listening.attach(None)

    def _before_running(self, path: str, source: str) -> None:
        self._import_setup.note_files(self._script.sources)
        self._files.check_source(path, source)
        if not self._request.warm:
            self._import_freezer.note_source(source)

    def _exit(self, status: int) -> NoReturn:
        """Scripts end with `os._exit(0)` to get past a library that hangs on exit."""
        if os.getpid() != self._pid or not capture.listener() or self._is_finishing:
            self._real_exit(status)
        with self._guard.locked():
            seen = self._results.milestone
            if status or not (seen.conversions or seen.lowerings or self._postponed):
                death = Failure("crashed", describe_death(status & 0xFF), user_location())
                self._guard.add_script_failure(death)
            self._stop()

    def converted(self, captured: CapturedConversion) -> None:
        with self._guard.locked():
            self._advance(conversions=1)
            has_peers = self._coordinator is not None and self._coordinator.identity.size > 1
            with self.guarded():
                analysis = self._results.add_conversion(captured, self.progress)
                if self._request.depth != "output" and not self._coordinator:
                    analysis.on_early_figures = self._publisher.publish
                try:
                    analysis.start(waits_for_ranks=has_peers)
                finally:  # It takes a snapshot, which the early figures need not wait for.
                    self._watch(analysis)
            self._stop_or_publish(is_last=self._request.until == "convert")

    def _watch(self, analysis: Analysis) -> None:
        from qdqlint.worker.capture.calls import watch_calls, watch_outputs

        record = self._results.follow(analysis)
        watch = partial(
            watch_calls,
            receive=partial(self._offer, analysis),
            is_interested=analysis.wants_inputs,
            before_call=record.before_call if record else None,
        )
        watch(analysis.captured.quantized)
        if record:
            record.watch = watch
        if analysis.script_outputs and not (self._coordinator or self._request.token_batches):
            watch_outputs(analysis.script_outputs)

    def _offer(self, analysis: Analysis, _: object, given: Batch) -> None:
        """The script has called the quantized model.

        In a trial, its first call shows that the edited model runs. The tokens of the earlier run then
        stand for all its calls, so that a model which generates is not judged on a text of its own.
        """
        from qdqlint.worker.analysis.token_batches import from_json

        if not (batch := analysis.captured.replayable(given)):
            return
        batches = [batch]
        if self._request.token_batches:
            with self.recording():
                batches = [] if analysis.offered else list(map(from_json, self._request.token_batches))
        for each in batches:
            self._take(analysis, each)

    def _take(self, analysis: Analysis, batch: Batch) -> None:
        with self._guard.locked():
            is_new = False
            with self.recording():
                is_new = analysis.wants_inputs() and analysis.offer(batch)
            if not is_new:
                return
            self._advance(inputs=1)
            # Threads would run the model, and draw random numbers, in the middle of our passes.
            is_alone = threading.current_thread() is threading.main_thread()
            if not analysis.wants_inputs() and not self._coordinator and is_alone:
                with self.guarded():
                    analysis.finish()
                self._stop_or_publish()
            elif self._is_at_milestone:
                self._stop_with_ranks()

    def used(self, changes_results: bool) -> None:
        with self._guard.locked():
            self._uses += 1
            if changes_results and not self._is_finishing:
                self._advance()
                self._results.milestone = dataclasses.replace(self._results.milestone, uses=self._uses)
            if self._is_at_milestone and not self._is_finishing:
                self._stop_with_ranks()

    def quantized_in_place(self, model: Any, function: str, location: Location | None) -> None:
        from qdqlint.worker.history.in_place import record_call

        with self.recording():
            record_call(model, function, location)

    def postpone(self, report: Callable[[], None], awaits_repair: bool = False) -> None:
        with self._guard.locked():
            self._postponed.append(report)
            self._advance()
            if self._request.until == "convert" and not awaits_repair:
                self._stop_with_ranks()

    def withdraw(self, models: Sequence[object]) -> None:
        with self._guard.locked():
            self._results.withdraw(models)

    def compared(self, conversion: Conversion) -> None:
        with self._guard.locked():
            self._advance(conversions=1)
            self._results.add_comparison(conversion)
            self._stop_or_publish()

    def lowered(self, earlier: Sequence[LoweringRecord], records: Sequence[LoweringRecord]) -> None:
        with self._guard.locked():
            self._advance(lowerings=1)
            with self.guarded():
                self._results.add_lowering(earlier, records)
            # After a failed call the script is about to fail, or to try another way.
            if not any(record.failed_call for record in records):
                is_lowered = any(record.is_lowered for record in records)
                self._stop_or_publish(is_last=is_lowered and self._request.until == "lowered")

    def _advance(self, conversions: int = 0, inputs: int = 0, lowerings: int = 0) -> None:
        before = self._results.milestone
        self._results.milestone = Milestone(
            before.conversions + conversions,
            before.inputs + inputs,
            elapsed_s=time.monotonic() - self._started_at - self._guard.time_s,
            lowerings=before.lowerings + lowerings,
            programs=self._files.programs,
            uses=before.uses,
        )

    @property
    def _is_at_milestone(self) -> bool:
        goal, now = self._request.stop_at, self._results.milestone
        if goal is None or now.inputs < goal.inputs or self._uses < goal.uses:
            return False
        return now.conversions >= goal.conversions and now.lowerings >= goal.lowerings

    def _stop_or_publish(self, is_last: bool = False) -> None:
        """`is_last` says that the request's `until` has come."""
        if is_last or self._is_at_milestone:
            self._stop_with_ranks()
        self._publisher.publish()
        self.progress("Running the script")

    def _stop_with_ranks(self) -> None:
        """Returns only on a rank that another one still needs, or that is finishing already."""
        if not self._coordinator:
            self._stop()
        if not self._is_finishing:
            self._coordinator.stop_together(self._stop)

    def _stop(self) -> NoReturn:
        self._finish()
        host.end_process_group()

    def _finish(self) -> None:
        """Completes the conversions, their histories, their candidates and the lowerings, in this order."""
        self._is_finishing = True
        results, guard, publish = self._results, self._guard, self._publisher.publish
        # Postponed conversions were complete when they were postponed, so only the count moves on.
        before = results.milestone
        while self._postponed:
            self._postponed.pop(0)()
        results.milestone = dataclasses.replace(before, conversions=results.milestone.conversions)

        analyses, lowerings, histories = results.analyses, results.lowerings, results.histories
        if histories:
            self._measure(histories.share_inputs, is_shared=False)
        if self._coordinator:
            self.progress("Waiting for the other ranks")
            analyses, lowerings, guard.failure = results.join_ranks(self._coordinator, guard.failure)
        for analysis in analyses:
            self._analyze(analysis, analysis.finish)
        for analysis in analyses if histories else ():
            assert histories
            self.progress("Checking the steps")
            self._analyze(analysis, partial(histories.conclude, analysis))
        for analysis in () if self._coordinator and self._coordinator.identity.size > 1 else analyses:
            self._analyze(analysis, analysis.add_repairs)
        if self._request.depth == "candidates":
            publish(together=True)
            for analysis in analyses:
                self._analyze(analysis, analysis.add_candidates)
        for work in lowerings.measurements(self.progress) if lowerings else ():
            if not self._coordinator:
                publish()
            self._measure(work, is_shared=False)
        publish(together=True, final=True)

    def _analyze(self, analysis: Analysis, work: Callable[[], None]) -> None:
        with analysis.captured.on_its_engine():
            self._measure(work, is_shared=analysis.ranks.size > 1)

    def _measure(self, work: Callable[[], None], is_shared: bool) -> None:
        """A failure in work that ranks share would leave the others waiting, so it ends them all."""
        earlier = self._guard.failure
        with self.guarded():
            work()
        if self._coordinator and is_shared and (failure := self._guard.failure) and failure is not earlier:
            self._publisher.publish()
            self._coordinator.fail_together(failure)
