"""Imports libraries ahead of a script, where that cannot change what the script does."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import os
import sys
import threading
from collections.abc import Callable

from qdqlint.report.gc_pause import gc_paused
from qdqlint.report.messages import Request
from qdqlint.report.stamps import digest, file_stamp
from qdqlint.worker.capture import state
from qdqlint.worker.capture.usercode import files_of_module, is_project_file, module_files
from qdqlint.worker.process import fork_safety, host, watchdog
from qdqlint.worker.process.channel import Channel

_SITES = tuple(folder for folder in sys.path if folder.endswith("-packages"))


class _Preloaded(set[str]):
    """The modules that this worker has tried to import ahead of its runs."""


def load(request: Request, channel: Channel, work_ahead: Callable[[], None]) -> str | None:
    """Returns what forbids a fork, if anything does."""
    if not host.can_fork_with_libraries():
        return "the system's libraries may not survive a fork"
    tried, thread_pools = state().part(_Preloaded), state().part(fork_safety.ThreadPools)
    modules_before = len(sys.modules)
    with watchdog.ending_on_hangup(channel), fork_safety.without_starting_the_driver():
        for name in request.preload:
            if name not in sys.modules and name not in tried and _is_library(name):
                tried.add(name)
                # The script will meet the same failure itself, on its own line.
                with contextlib.suppress(Exception, SystemExit), gc_paused():
                    importlib.import_module(name)
        work_ahead()
    thread_pools.before_fork()
    if threading.active_count() > 1:
        return "a library started a thread on import"
    if len(sys.modules) > modules_before and fork_safety.would_lose_an_accelerator():
        return "a library started an accelerator on import"
    if own := _shadowed(first_on_path(request)):
        return f"the project has a module of its own named {own}"
    return None


def holds_only(names: set[str]) -> bool:
    """Whether nothing else has been imported ahead of a script."""
    return state().part(_Preloaded) <= names


def first_on_path(request: Request) -> str:
    return request.cwd if request.module else os.path.dirname(os.path.realpath(request.script))


def packages_stamp() -> str:
    """A distribution's folder has its version in its name."""
    return digest("\n".join(file_stamp(folder) for folder in _SITES))


def library_modules() -> tuple[str, ...]:
    """The library modules that are imported by now, in order."""
    names = (name for name, _, file in module_files() if not is_project_file(file))
    return tuple(name for name in names if "__main__" not in name and "qdqlint" not in name)


def _is_library(name: str) -> bool:
    files = files_of_module(name.partition(".")[0])
    return bool(files) and not any(map(is_project_file, files))


def _shadowed(folder: str) -> str | None:
    for entry in os.listdir(folder):
        name = entry.partition(".")[0]
        if name in sys.modules and name != "__main__" and name not in sys.builtin_module_names:
            spec = importlib.machinery.PathFinder.find_spec(name, [folder])
            if spec and spec.origin:
                return name
    return None
