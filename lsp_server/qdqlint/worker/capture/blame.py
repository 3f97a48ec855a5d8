"""Whether an error or a crash is ours, although it happened below the script's frames.

A module that does Python's own work for the script, or rejects its arguments, sets `RAISES_FOR_THE_SCRIPT`.
What it raises is then the script's error.
"""

from __future__ import annotations

import os
import platform
import sys
import traceback
from collections.abc import Iterable

from qdqlint.report import Failure
from qdqlint.report.crashes import OWN_FAULT, summary_of
from qdqlint.worker.capture import handover, patching
from qdqlint.worker.capture.usercode import is_user_file

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
_REPAIRS = os.path.join(_FOLDER, "repairs", "")
"""To a script that imports them, they are a library like any other."""
_LIBRARIES = (
    "torch",
    "torchao",
    "executorch",
    "transformers",
    "numpy",
    "llmcompressor",
    "bitsandbytes",
    "modelopt",
)


def is_ours(stack: Iterable[str], is_measuring: bool = False) -> bool:
    """Whether our code is nearer to the fault than the user's. `stack` has file names, innermost first.

    A wrapper that has handed the script's call over to the library does not count: those are the frames
    from one in `handover` out to the next in `patching`. While we measure, such calls are our own.
    """
    has_handed_over = False
    for path in stack:
        if not path.startswith(_FOLDER) or path.startswith(_REPAIRS):
            if is_user_file(path):
                return False
        elif path == handover.__file__:
            has_handed_over = not is_measuring
        elif path == patching.__file__:
            has_handed_over = False
        elif not has_handed_over:
            return not _raises_for_the_script(path)
    return False


def _raises_for_the_script(path: str) -> bool:
    own = (vars(module) for name, module in list(sys.modules.items()) if name.startswith("qdqlint."))
    return any(each.get("RAISES_FOR_THE_SCRIPT") for each in own if each.get("__file__") == path)


def has_caused(error: BaseException) -> bool:
    """The script may use up the stack or the memory, and leave the failing allocation to us."""
    if not isinstance(error, Exception) or isinstance(error, RecursionError | MemoryError):
        return False
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return is_ours(frame.f_code.co_filename for frame, _ in frames)


def own_error(error: BaseException) -> Failure:
    return own_failure(summary_of(error), "".join(traceback.format_exception(error)))


def own_failure(what: str, trace: str) -> Failure:
    """The versions are the worker's, which the session cannot know."""
    versions = [f"Python {platform.python_version()} at {sys.executable}"]
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions.append(f"{name} {version}")
    return Failure("internal", f"{OWN_FAULT}: {what}", None, f"{trace}\nThe worker: {', '.join(versions)}\n")
