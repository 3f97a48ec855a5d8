"""Whether an error or a crash is ours, although it happened below the script's frames."""

from __future__ import annotations

import linecache
import os
import platform
import re
import sys
import traceback
from collections.abc import Iterable

from qdqlint.report import Failure, Location
from qdqlint.report.crashes import OWN_FAULT, summary_of
from qdqlint.worker.capture.usercode import is_user_file

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
_PYTHONS_WORK = {
    "script.py",
    "descriptors.py",
    "redirect.py",
    "overlay.py",
    "listing.py",
    "protected_run.py",
    "precedent.py",
}
"""These do what the interpreter would do, and raise what it would raise."""
_CONDUITS = {"patching.py", "native_io.py", "api.py", "direct.py"}
"""These only pass calls on, or reject their arguments."""
_HANDS_OVER = re.compile(r"\breal\b|\bconvert\(\)|\bchooser\(")
"""A wrapper calls the library on such a line, and what comes of that is not its doing."""
_LIBRARIES = ("torch", "torchao", "executorch", "transformers", "numpy")


def is_ours(stack: Iterable[Location]) -> bool:
    """`stack` has the innermost frame first."""
    for frame in stack:
        name = os.path.basename(frame.path)
        if not frame.path.startswith(_FOLDER):
            if is_user_file(frame.path):
                return False
        elif name in _PYTHONS_WORK:
            return False
        elif name not in _CONDUITS and not _HANDS_OVER.search(_own_text(frame)):
            return True
    return False


def has_caused(error: BaseException) -> bool:
    """The script may use up the stack or the memory, and leave the last straw to us."""
    if not isinstance(error, Exception) or isinstance(error, RecursionError | MemoryError):
        return False
    return is_ours(stack_of(error))


def stack_of(error: BaseException) -> list[Location]:
    frames = traceback.walk_tb(error.__traceback__)
    return [Location(frame.f_code.co_filename, line or 1) for frame, line in frames][::-1]


def own_error(error: BaseException) -> Failure:
    return own_failure(summary_of(error), "".join(traceback.format_exception(error)))


def own_failure(what: str, trace: str) -> Failure:
    """The versions are the worker's, which the session cannot know."""
    versions = [f"Python {platform.python_version()} at {sys.executable}"]
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions.append(f"{name} {version}")
    return Failure("internal", f"{OWN_FAULT}: {what}", None, f"{trace}\nThe worker: {', '.join(versions)}\n")


def _own_text(frame: Location) -> str:
    """Behind a launcher our files are not on disk, and only their modules' loader has the text."""
    own = (vars(module) for name, module in list(sys.modules.items()) if name.startswith("qdqlint."))
    namespace = next((each for each in own if each.get("__file__") == frame.path), None)
    return linecache.getline(frame.path, frame.line, namespace)
