"""One run of a script: the request that describes it, and its way to a worker and back."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from qdqlint.report import Failure, Report
from qdqlint.report.messages import Allowlist, Request, Results, RunMetadata
from qdqlint.report.scratch import with_scratch
from qdqlint.report.size_limits import MOST_SOURCE_BYTES, too_large
from qdqlint.report.stamps import digest
from qdqlint.session.disk import file_size, leading_imports
from qdqlint.session.record import Record
from qdqlint.session.remote.copies import with_copies
from qdqlint.session.remote.launcher import is_a_rank, launcher_of, torchrun_of
from qdqlint.session.target import Target, environment, interpreter
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings, project_root


class ScriptRunner:
    """Runs one script, here or behind a launcher, and keeps nothing of its results."""

    def __init__(self, target: Target, workers: Workers, cache_folder: Path) -> None:
        self._target = target
        self._workers = workers
        self.copies = cache_folder.resolve() / "remote"
        """Holds copies of the files that exist only on a launcher's side."""

    def request(self, settings: Settings, cwd: str, last: Record | None, protect: bool = False) -> Request:
        """`protect` is for a run that we start."""
        script = self._target.script
        request = Request(
            script,
            cwd,
            str(project_root(Path(script))),
            self._target.module,
            settings.args,
            settings.measuring,
            seed=last.seed if last else 0,
            timeout_s=settings.timeout_s,
            memory_limit_mb=settings.memory_limit_mb,
            preload=leading_imports(script) + (last.metadata.libraries if last else ()),
            earlier_setup=last.metadata.setup if last else None,
            torchrun=torchrun_of(settings),
            is_rank=is_a_rank(),
        )
        precedent = (last and last.precedent) or Allowlist()
        return (
            replace(request, is_protected=not settings.allow_writes, precedent=precedent)
            if protect
            else request
        )

    def execute(self, request: Request, settings: Settings, callbacks: RunCallbacks) -> Results:
        if (size := file_size(request.script)) > MOST_SOURCE_BYTES:
            reason = too_large(os.path.basename(request.script), size, MOST_SOURCE_BYTES)
            return Results(self.refusal(reason), RunMetadata())
        launcher = launcher_of(settings)
        with contextlib.nullcontext(request) if launcher else with_scratch(request) as request:
            return self._workers.run(
                request, interpreter(settings), environment(settings), callbacks, launcher
            )

    def localized(self, report: Report, settings: Settings) -> Report:
        """With every location in a file that this machine has."""
        launcher = launcher_of(settings)
        return with_copies(report, self.copies / digest(str(launcher))[:12]) if launcher else report

    def refusal(self, message: str) -> Report:
        return Report(self._target.script, failure=Failure("environment", message))
