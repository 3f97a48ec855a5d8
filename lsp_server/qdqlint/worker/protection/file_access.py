"""One run's use of files."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable

from qdqlint.report import Failure
from qdqlint.report.messages import Request, RunMetadata
from qdqlint.worker.capture import descriptors, native_io
from qdqlint.worker.capture.dependencies import Dependencies
from qdqlint.worker.capture.native_io import Intent, Opener
from qdqlint.worker.protection import allowlist, kernel
from qdqlint.worker.protection.protected_run import ProtectedRun


class FileAccess:
    """Records what the script reads and writes, and in a protected run redirects its writes.

    Make it while the process has one thread, and `start` it just before the script.
    """

    def __init__(self, request: Request) -> None:
        self._protection = ProtectedRun(request) if request.is_protected else None
        self._allowlist = self._protection.allowlist if self._protection else None
        self._makes_allowlist = not (self._protection or kernel.can_refuse(os.path.realpath(request.project)))
        self._redirected: Opener = lambda name, intent: name
        with descriptors.reserving():
            self._dependencies = Dependencies(request.project, request.scratch, self._check_program)

    def start(self) -> None:
        # In this order, so that the record has the names that the script used.
        if self._protection:
            self._redirected = self._protection.redirect(self._dependencies.opened)
        self._dependencies.record()
        native_io.open_through(self._open_natively)

    @property
    def programs(self) -> tuple[str, ...]:
        return tuple(self._dependencies.programs)

    def check_source(self, path: str, source: str) -> None:
        """Raises if this file of the user's may not run."""
        if self._allowlist:
            allowlist.check_source(self._allowlist, path, source)

    def explain(self, failure: Failure, error: BaseException) -> Failure:
        """Adds what the protection has to do with the script's failure."""
        if self._protection and failure.kind == "raised":
            return self._protection.explain(failure, error, self.programs)
        return failure

    def metadata(self, sources: Iterable[str]) -> RunMetadata:
        metadata = self._dependencies.metadata()
        if self._makes_allowlist:
            return dataclasses.replace(metadata, precedent=allowlist.allowlist_of(sources, self.programs))
        return metadata

    def _check_program(self, program: str) -> None:
        if self._allowlist:
            allowlist.check_program(self._allowlist, program)

    def _open_natively(self, name: str, intent: Intent) -> str:
        self._dependencies.opened(name, intent)
        return self._redirected(name, intent)
