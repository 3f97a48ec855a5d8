"""Refuses the writes that cannot be redirected, and names the way out where a script fails for that."""

from __future__ import annotations

import dataclasses
import errno
import linecache
import os
import re
import subprocess
from collections.abc import Collection, Iterator
from typing import Any

from qdqlint.report import Failure
from qdqlint.report.messages import ALLOW_WRITES
from qdqlint.report.stamps import is_within
from qdqlint.worker.capture.accesses import intent_of_flags
from qdqlint.worker.capture.file_hooks import are_file_hooks_off, file_hooks_off
from qdqlint.worker.capture.native_io import database_file
from qdqlint.worker.protection.allowlist import NotAllowedError
from qdqlint.worker.protection.overlay import Overlay

RAISES_FOR_THE_SCRIPT = True
_CHANGED_PATHS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
"""Audit events, with the positions of their paths."""
_REFUSED = re.compile(
    r"permission denied|read-only file system|readonly database|unable to (open|create)|cannot be opened"
    r"|failed to open|could not open|cannot open",
    re.IGNORECASE,
)
"""Native code seldom keeps the error number."""
_FILE_NAME = re.compile(r"""(?<![\w.])(?:[\w.~-]*[/\\])*[\w-]+\.[A-Za-z]\w*(?![\w(])""")
_QUOTED = re.compile(r"""(["'])(.*?)\1""")
_WHY = "A run that qdqlint starts may not change your files"


def refuse_write(overlay: Overlay, event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook for what gets past the stand-ins, as `io.FileIO` does. Landlock would allow a `chmod`."""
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
                is_allowed = is_within(path, overlay.folder) or overlay.is_exempt(path)
            if not is_allowed:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)


def explained(
    failure: Failure, error: BaseException, programs: Collection[str], has_written: bool
) -> Failure:
    """`programs` are those that the script has started."""
    said = failure.message.removesuffix(".")
    for cause in _chain(error):
        if isinstance(cause, NotAllowedError):
            message = f"The run was stopped, because {cause}. Run `qdqlint check` or Analyze first, so that"
            message += f" qdqlint sees what that writes. Otherwise, {ALLOW_WRITES}."
            return Failure("environment", message, cause.location or failure.location)
        if _is_refusal(cause):
            file = _file_of(cause, failure)
            what = f"cannot redirect the write to {file}" if file else "cannot redirect every write"
            message = f"{_WHY}, and it {what}. The script then failed: {said}. To go on, {ALLOW_WRITES}."
            return dataclasses.replace(failure, kind="environment", message=message)
    if programs or (has_written and isinstance(error, OSError | ImportError)):
        who = f"`{next(iter(programs))}`" if programs else "native code"
        hint = f"{_WHY}, so {who} can neither write nor read what the script wrote"
        return dataclasses.replace(failure, message=f"{said}. {hint}. If that is the cause, {ALLOW_WRITES}.")
    return failure


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_refusal(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in (errno.EACCES, errno.EROFS, errno.EPERM)
    is_native = isinstance(error, Exception) and not isinstance(error, ImportError | SyntaxError)
    text = " ".join(each for each in error.args if isinstance(each, str))
    return isinstance(error, subprocess.CalledProcessError) or (is_native and bool(_REFUSED.search(text)))


def _file_of(error: BaseException, failure: Failure) -> str | None:
    if isinstance(error, OSError) and error.filename:
        return str(error.filename)
    if isinstance(error, subprocess.CalledProcessError):  # Its command is quoted whole.
        return None
    line = linecache.getline(failure.location.path, failure.location.line) if failure.location else ""
    literals = (text for _, text in _QUOTED.findall(line) if _FILE_NAME.fullmatch(text))
    return next(literals, None)
