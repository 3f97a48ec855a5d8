"""Our own faults, each in a file that the user can attach to a bug report."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import platformdirs

from qdqlint import __version__
from qdqlint.report import Failure
from qdqlint.report.crashes import OWN_FAULT, summary_of
from qdqlint.report.messages import Results
from qdqlint.report.stamps import digest

_MOST_FILES = 20
_MOST_CHARACTERS = 200_000


def failure_of(error: BaseException) -> Failure:
    """For an exception in this process."""
    trace = "".join(traceback.format_exception(error))
    return Failure("internal", f"{OWN_FAULT}: {summary_of(error)}", None, trace)


def own_fault(error: BaseException) -> str:
    """Logs an exception of this process, and returns what to tell the user."""
    return _logged(failure_of(error)).message


def with_log(results: Results) -> Results:
    """If the run's failure is ours, it is logged, and says where."""
    if (failure := results.report.failure) and failure.kind == "internal":
        return replace(results, report=replace(results.report, failure=_logged(failure)))
    return results


def _logged(failure: Failure) -> Failure:
    import platform  # Every command loads this file, and `check` must start quickly.

    text = (
        f"qdqlint {__version__}, Python {platform.python_version()} at {sys.executable}, "
        f"{platform.platform()}\n\n{failure.message}\n\n{failure.traceback[-_MOST_CHARACTERS:]}"
    )
    try:
        advice = f"Please attach {_write(text)} to a bug report."
    except OSError as error:
        with contextlib.suppress(OSError):
            print(text, file=sys.stderr)
        advice = f"Its log could not be written ({error}), and went to stderr."
    return replace(failure, message=f"{failure.message.removesuffix('.')}. {advice}")


def _write(text: str) -> Path:
    """Named by its content, so that a fault that returns on every save takes one file."""
    cache = os.environ.get("QDQLINT_CACHE_DIR")
    folder = Path(cache, "logs").absolute() if cache else platformdirs.user_log_path("qdqlint")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = folder / f"fault-{digest(text)[:12]}.log"
    file.write_text(text, encoding="utf-8", errors="backslashreplace")
    with contextlib.suppress(FileNotFoundError):  # Another process is clearing up too.
        others = sorted(set(folder.glob("fault-*.log")) - {file}, key=lambda each: -each.stat().st_mtime)
        for old in others[_MOST_FILES - 1 :]:
            old.unlink()
    return file
