"""Says so where a script fails because a write was refused, and names the way out."""

from __future__ import annotations

import dataclasses
import errno
import linecache
import re
import subprocess
from collections.abc import Collection, Iterator

from qdqlint.report import Failure
from qdqlint.report.messages import ALLOW_WRITES
from qdqlint.worker.protection.allowlist import NotAllowedError

_REFUSED = re.compile(
    r"permission denied|read-only file system|readonly database|unable to (open|create)|cannot be opened"
    r"|failed to open|could not open|cannot open",
    re.IGNORECASE,
)
"""Native code seldom keeps the error number."""
_FILE_NAME = re.compile(r"""(?<![\w.])(?:[\w.~-]*[/\\])*[\w-]+\.[A-Za-z]\w*(?![\w(])""")
_QUOTED = re.compile(r"""(["'])(.*?)\1""")
_WHY = "A run that qdqlint starts may not change your files"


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
