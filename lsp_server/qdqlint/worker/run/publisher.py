"""Puts a run's report together, and sends it to the session."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass, field

from qdqlint.report import Failure, Report
from qdqlint.report.messages import Progress, Request, Results
from qdqlint.worker.capture import gaps, patching
from qdqlint.worker.capture.config_files import ConfigFiles
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.capture.script import UserScript
from qdqlint.worker.capture.without_values import failure_without_values
from qdqlint.worker.process import preload
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.import_setup import ImportSetupWatcher
from qdqlint.worker.protection.file_access import FileAccess
from qdqlint.worker.ranks import merging
from qdqlint.worker.run.fault_guard import FaultGuard
from qdqlint.worker.run.results import RunResults

_NO_QUANTIZATION = (
    "The script converted no model through a quantization API that qdqlint knows. "
    "For other ways to quantize, call `qdqlint.compare(float_model, quantized_model, inputs)`."
)


@dataclass
class Publisher:
    """Sends all that is known so far, as often as that grows, so that a crash loses little."""

    request: Request
    channel: Channel
    script: UserScript
    import_setup: ImportSetupWatcher
    files: FileAccess
    guard: FaultGuard
    results: RunResults
    _pid: int = field(default_factory=os.getpid)
    _published: Results | None = None

    def progress(self, message: str, fraction: float | None = None) -> None:
        with self.guard.locked():
            self.channel.send(Progress(message, fraction))

    def publish(self, together: bool = False, final: bool = False) -> None:
        """`together` says that every rank is here, and that the analyses are merged."""
        coordinator = self.results.coordinator
        self.import_setup.check_path()
        failure = self.import_setup.failure or self.guard.failure
        is_partial = not final or self.request.until != "end"
        sources = self.script.sources | state().part(ConfigFiles).sources
        report = Report(self.script.path, failure=failure, sources=sources, is_partial=is_partial)
        report = self.results.added_to(report, together)
        metadata = dataclasses.replace(
            self.files.metadata(list(self.script.sources.values())),
            libraries=preload.library_modules() if final else (),
            milestone=self.results.milestone,
            setup=self.import_setup.setup,
            token_batches=self.results.token_batches() if final else (),
        )
        if coordinator and together:
            reports, by_rank = zip(*coordinator.gather((report, metadata)), strict=True)
            report, metadata = merging.merged_report(reports), merging.merged_metadata(by_rank)
        report = gaps.disclosed(report, final, patching.missing_modules())
        if final and not (report.has_results or report.failure):
            cause = self.script.thread_failure or failure_without_values()
            failure = cause or Failure("no quantization", _NO_QUANTIZATION)
            report = dataclasses.replace(report, failure=failure)
        self._published = Results(report, metadata, final)
        self.channel.send(self._published)
        if coordinator and final:
            coordinator.leave()

    def publish_late_writes(self) -> None:
        """What the script's exit handlers wrote is its output too."""
        if (sent := self._published) and os.getpid() == self._pid and not self.results.coordinator:
            writes = self.files.metadata(()).writes
            if writes != sent.metadata.writes:
                metadata = dataclasses.replace(sent.metadata, writes=writes)
                self.channel.send(dataclasses.replace(sent, metadata=metadata))
