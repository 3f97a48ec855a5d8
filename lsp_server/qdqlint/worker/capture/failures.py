"""Says what an exception means for the user, and on which of their lines."""

from __future__ import annotations

import dataclasses
import re
import sys
import traceback
from collections.abc import Callable
from types import MethodType, TracebackType

from qdqlint.report import Failure, Location
from qdqlint.report.crashes import summary_of
from qdqlint.worker.capture import blame
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.capture.usercode import is_project_file, is_user_file, location_of, real_path

_LONGEST_TRACEBACK = 50_000
_HEADER = "Traceback (most recent call last):"
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory|std::bad_alloc")
_NO_HISTOGRAM = re.compile(r"histc: range of .* is not finite")
_ARGUMENTS = "Give its arguments after `--`, or in the `args` setting."


class UserCodeError(Exception):
    """What the user gave cannot be measured: a function that the settings name, or the model."""


class _Explainers(list[Callable[[BaseException], str | None]]):
    """What the flows have given to `explain_errors`."""


def explain_errors(explain: Callable[[BaseException], str | None]) -> None:
    """`explain` has better words for some of a library's errors, and None for the others."""
    state().part(_Explainers).append(explain)


def failure_of(error: BaseException, may_be_ours: bool = True) -> Failure:
    if may_be_ours and (ours := _own_error_behind(error)):
        return blame.own_error(ours)
    entries = _user_entries(error)
    text = "".join(traceback.format_exception(type(error), error, entries[0] if entries else None))
    location = location_of(entries[-1]) if entries else None
    failure = Failure("raised", summary_of(error), location, text[-_LONGEST_TRACEBACK:])
    return _explained_exit(error, failure) if isinstance(error, SystemExit) else _explained(error, failure)


def _own_error_behind(error: BaseException) -> BaseException | None:
    """A script or its framework may catch an error of ours, and raise another or exit."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link and id(link) not in seen:
        if blame.has_caused(link):
            return link
        seen.add(id(link))
        link = link.__context__ if isinstance(link, SystemExit) else link.__cause__
        if link and not _user_entries(link):  # It never reached the script, so it was dealt with.
            break
    return None


def _user_entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        if is_user_file(entry.tb_frame.f_code.co_filename):
            entries.append(entry)
        entry = entry.tb_next
    return entries


def _explained(error: BaseException, failure: Failure) -> Failure:
    def saying(message: str, location: Location | None = None) -> Failure:
        return dataclasses.replace(failure, message=message, location=location or failure.location)

    if isinstance(error, SyntaxError) and error.filename and is_project_file(error.filename):
        where = Location(real_path(error.filename), max(1, error.lineno or 1))
        return saying(f"{type(error).__name__}: {error.msg}", where)
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "torchao"):
        message = (
            f"{sys.executable} has no {error.name}. Choose the interpreter that you run this script with "
            f"(the `python` setting), or install it there: {sys.executable} -m pip install {error.name}"
        )
        return dataclasses.replace(failure, kind="environment", message=message)
    if explanation := next(filter(None, (explain(error) for explain in state().part(_Explainers))), None):
        return saying(explanation)
    if isinstance(error, EOFError) and "reading a line" in failure.message:
        return saying(f"{failure.message} (under qdqlint a script has no keyboard input)")
    is_runtime_error = isinstance(error, RuntimeError)
    if isinstance(error, MemoryError) or (is_runtime_error and _NO_MEMORY.search(failure.message)):
        return saying(f"The script ran out of memory. {failure.message}")
    if is_runtime_error and _NO_HISTOGRAM.search(failure.message):
        cause = "an observer was given NaN or inf, by the inputs or the float model"
        return saying(f"{failure.message}: {cause}")
    if remote := _remote_traceback(error):
        frames = _FRAME.findall(remote)
        own = [Location(real_path(path), int(line)) for path, line in frames if is_user_file(path)]
        said = next((line for line in remote.split("\n") if line[:1].isalpha()), failure.message)
        return saying(f"{said[:500]} (in a child process)", own[-1] if own else None)
    return failure


def _remote_traceback(error: BaseException) -> str | None:
    """Data loaders and process pools hand on a worker's error with its traceback as text."""
    is_pooled = "RemoteTraceback" in type(error.__cause__).__name__
    texts = [str(error.__cause__)] if is_pooled else [each for each in error.args if isinstance(each, str)]
    found = (text for text in texts if _HEADER in text and (is_pooled or text.startswith("Caught ")))
    return next((text.rpartition(_HEADER)[2] for text in found), None)


def _explained_exit(error: SystemExit, failure: Failure) -> Failure:
    """Argument parsers, click and Hydra print what is wrong, and then exit with a mere number."""
    exited = f"The script exited with {repr(error.code)[:500]}"
    cause, location = error.__context__ or _kept_by_click(error), failure.location
    if usage_error := _usage_error(error, cause):
        message = f"{exited}: {usage_error[:500].removesuffix('.')}. {_ARGUMENTS}"
    elif isinstance(cause, Exception):
        inner = failure_of(cause)
        message, location = f"{exited}, after {inner.message}", inner.location or location
    else:
        message = f"{exited}."
    return dataclasses.replace(failure, message=message, location=location)


def _kept_by_click(error: SystemExit) -> BaseException | None:
    """Newer releases leave the `except` block before they exit, and keep only the error's `show`."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    in_click = (frame for frame in frames if frame.f_globals.get("__name__") == "click.core")
    values = (value for frame in in_click for value in frame.f_locals.values())
    owners = (value.__self__ for value in values if isinstance(value, MethodType))
    return next((owner for owner in owners if isinstance(owner, Exception)), None)


def _usage_error(error: SystemExit, cause: BaseException | None) -> str | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "argparse" and frame.f_code.co_name == "error":
            return str(frame.f_locals["message"])
    is_clicks = any(cls.__name__ == "UsageError" for cls in type(cause).__mro__)
    return str(cause.format_message()) if is_clicks and cause and hasattr(cause, "format_message") else None
