"""Tells the user's code from libraries, and frames' places in it."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import PurePath
from types import CodeType, FrameType, ModuleType, TracebackType

from qdqlint.report import Location
from qdqlint.report.installed import is_installed
from qdqlint.report.library_caches import code_caches


@cache
def real_path(path: str) -> str:
    """The cache belongs to the process, and is cleared for each request and again for its script."""
    return os.path.realpath(path)


def is_repairs_file(filename: str) -> bool:
    return os.path.basename(filename) == "qdq_repairs.py"


@cache
def is_user_file(filename: str) -> bool:
    """Whether its lines can be blamed. The repairs that a fix has copied into the project are a library."""
    return is_project_file(filename) and not is_repairs_file(filename)


@cache
def is_project_file(filename: str) -> bool:
    if filename.startswith("<") or not os.path.isabs(filename) or is_installed(filename):
        return False
    # Asked for each file, since the script may have moved a cache by now.
    return not any(map(PurePath(real_path(filename)).is_relative_to, code_caches(os.environ)))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def module_files() -> list[tuple[str, ModuleType, str]]:
    """The imported modules that have a file, in order. It asks no `__getattr__`, which may import."""
    modules = list(sys.modules.items())
    found = ((name, each, getattr(each, "__dict__", {}).get("__file__")) for name, each in modules)
    return [(name, module, file) for name, module, file in found if isinstance(file, str)]


def files_of_module(name: str) -> list[str]:
    """Where a top-level module would be imported from, if anywhere. A namespace package has many places."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec and spec.origin:
        return [spec.origin]
    return [os.path.join(each, "__init__.py") for each in (spec and spec.submodule_search_locations) or ()]


def user_location(frame: FrameType | None = None) -> Location | None:
    """The innermost user frame's place, at or above `frame`, by default the caller's."""
    frames = stack(frame or sys._getframe(1))
    return next((location_of(frame) for frame in frames if is_user_file(frame.f_code.co_filename)), None)


def location_of(place: FrameType | TracebackType) -> Location:
    if isinstance(place, FrameType):
        return _location(place.f_code.co_filename, place.f_code, place.f_lasti, place.f_lineno or 1)
    code = place.tb_frame.f_code
    return _location(code.co_filename, code, place.tb_lasti, place.tb_lineno or 1)


@cache
def _location(filename: str, code: CodeType, instruction: int, line: int) -> Location:
    # Code objects compare equal across files, hence the file name in the key.
    end = None
    if sys.version_info >= (3, 11) and instruction >= 0:
        _, end_line, _, end_column = next(islice(code.co_positions(), instruction // 2, None))
        end = None if end_line is None or end_column is None else (end_line, end_column)
    return Location(real_path(filename), line, end)
