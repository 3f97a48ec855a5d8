"""Switches the layers of protection on, in the process that is about to run the script."""

from __future__ import annotations

import errno
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from typing import Any

from qdqlint.report import Failure
from qdqlint.report.library_caches import compile_caches, library_caches
from qdqlint.report.messages import Request
from qdqlint.report.stamps import is_within
from qdqlint.worker.capture.accesses import intent_of_flags
from qdqlint.worker.capture.file_hooks import are_file_hooks_off, file_hooks_off
from qdqlint.worker.capture.native_io import Intent, Opener, database_file
from qdqlint.worker.protection import kernel, refusals
from qdqlint.worker.protection.overlay import Overlay
from qdqlint.worker.protection.redirect import Redirect

RAISES_FOR_THE_SCRIPT = True
_CHANGED_PATHS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
"""Audit events, with the positions of their paths."""


class ProtectedRun:
    """The overlay and the kernel's rules for one run.

    Make it while the process has one thread: the kernel's rules reach only those that start later.
    """

    def __init__(self, request: Request) -> None:
        assert request.scratch
        project = os.path.realpath(request.project)
        temp = os.path.join(request.scratch, "tmp")
        os.makedirs(temp, exist_ok=True)
        caches = _caches_outside(project)
        self._scratch = request.scratch
        self._overlay = Overlay(request.scratch, exempt=[temp, *caches, "/proc", "/sys"])
        for variable, cache in compile_caches(os.environ).items():  # Compilers do not see the overlay.
            os.environ[variable] = cache if cache in caches else os.path.join(temp, variable.lower())
        os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temp))
        tempfile.tempdir = temp
        is_refused = kernel.refuse_writes(project, [request.scratch, *caches])
        self.allowlist = None if is_refused else request.precedent
        """All that the run may use, where the system cannot refuse its writes."""

    def redirect(self, announce: Callable[[str, Intent], None]) -> Opener:
        """Returns what native code has to open in place of a file."""
        redirect = Redirect(self._overlay, announce)
        redirect.install()
        sys.addaudithook(self._refuse)
        return redirect.location

    def explain(self, failure: Failure, error: BaseException, programs: Collection[str]) -> Failure:
        with file_hooks_off():
            return refusals.explained(failure, error, programs, has_written=not self._overlay.is_empty)

    def _refuse(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The writes that get past the stand-ins, as `io.FileIO` does. Landlock would allow a `chmod`."""
        if event == "open":
            names = [] if intent_of_flags(arguments[2]) == "read" else [arguments[0]]
        elif event == "sqlite3.connect":
            names = [database_file(arguments[0])]
        elif event in _CHANGED_PATHS:
            names = [arguments[position] for position in _CHANGED_PATHS[event]]
        else:
            return
        for name in names:
            if isinstance(name, str | bytes | os.PathLike) and not are_file_hooks_off():
                with file_hooks_off():
                    path = os.path.realpath(os.fsdecode(name))
                    is_allowed = is_within(path, self._scratch) or self._overlay.is_exempt(path)
                if not is_allowed:
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)


def _caches_outside(project: str) -> list[str]:
    caches = filter(os.path.isdir, library_caches(os.environ))
    return [cache for cache in caches if not is_within(cache, project) and not is_within(project, cache)]
