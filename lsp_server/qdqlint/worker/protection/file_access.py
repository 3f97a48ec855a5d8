"""One run's use of files."""

from __future__ import annotations

import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterable
from functools import partial

from qdqlint.report import Failure
from qdqlint.report.library_caches import compile_caches, library_caches
from qdqlint.report.messages import Allowlist, Request, RunMetadata
from qdqlint.report.stamps import is_within
from qdqlint.report.yaml_text import is_yaml
from qdqlint.worker.capture import accesses, native_io
from qdqlint.worker.capture.dependencies import Dependencies
from qdqlint.worker.capture.file_hooks import file_hooks_off
from qdqlint.worker.capture.native_io import Intent
from qdqlint.worker.protection import allowlist, kernel, refusals
from qdqlint.worker.protection.overlay import Overlay
from qdqlint.worker.protection.redirect import Redirect


class FileAccess:
    """Records what the script reads and writes, and in a protected run redirects or refuses its writes.

    Make it while the process has one thread, since the kernel's rules reach only those that start later.
    `start` it just before the script.
    """

    def __init__(self, request: Request) -> None:
        project = os.path.realpath(request.project)
        self._overlay: Overlay | None = None
        self._allowlist: Allowlist | None = None
        """All that a protected run may use, where the system cannot refuse its writes."""
        if request.is_protected:
            assert request.scratch
            self._overlay, is_refused = _protect(project, request.scratch)
            self._allowlist = None if is_refused else request.precedent
        self._view = _with_edited_files(self._overlay, request)
        self._makes_allowlist = not (request.is_protected or kernel.can_refuse(project))
        check_program = partial(allowlist.check_program, self._allowlist)
        self._dependencies = Dependencies(project, request.scratch, check_program)

    def start(self) -> None:
        def open_natively(name: str, intent: Intent) -> str:
            self._dependencies.opened(name, intent)
            return str(redirect.location(name, intent)) if redirect else name

        # In this order, so that the record has the names that the script used.
        redirect = None
        if self._view:
            redirect = Redirect(self._view, self._dependencies.opened)
            redirect.install()
        if self._overlay:
            sys.addaudithook(partial(refusals.refuse_write, self._overlay))
        accesses.watch(self._dependencies)
        native_io.open_through(open_natively)

    @property
    def programs(self) -> tuple[str, ...]:
        return tuple(self._dependencies.programs)

    def check_source(self, path: str, source: str) -> None:
        """Raises if this file of the user's may not run."""
        if self._allowlist:
            allowlist.check_source(self._allowlist, path, source)

    def explain(self, failure: Failure, error: BaseException) -> Failure:
        """Adds what the protection has to do with the script's failure."""
        if self._overlay and failure.kind == "raised":
            with file_hooks_off():
                return refusals.explained(failure, error, self.programs, not self._overlay.is_empty)
        return failure

    def metadata(self, sources: Iterable[str]) -> RunMetadata:
        metadata = self._dependencies.metadata()
        if self._makes_allowlist:
            return dataclasses.replace(metadata, precedent=allowlist.allowlist_of(sources, self.programs))
        return metadata


def _with_edited_files(overlay: Overlay | None, request: Request) -> Overlay | None:
    """Edited code is compiled from memory, but a library opens a config file itself."""
    edited = {os.path.realpath(path): text for path, text in request.edited_sources.items() if is_yaml(path)}
    if edited and not overlay:
        assert request.scratch
        overlay = Overlay(request.scratch, exempt=None)
    for path, text in edited.items():
        assert overlay
        overlay.lay_over(path, text.encode())
    return overlay


def _protect(project: str, scratch: str) -> tuple[Overlay, bool]:
    """Returns the run's overlay, and whether the kernel refuses every write that gets past it."""
    temp = os.path.join(scratch, "tmp")
    os.makedirs(temp, exist_ok=True)
    existing = filter(os.path.isdir, library_caches(os.environ))
    caches = [each for each in existing if not is_within(each, project) and not is_within(project, each)]
    overlay = Overlay(scratch, exempt=[temp, *caches, "/proc", "/sys"])
    for variable, cache in compile_caches(os.environ).items():  # Compilers do not see the overlay.
        os.environ[variable] = cache if cache in caches else os.path.join(temp, variable.lower())
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temp))
    tempfile.tempdir = temp
    return overlay, kernel.refuse_writes(project, [scratch, *caches])
