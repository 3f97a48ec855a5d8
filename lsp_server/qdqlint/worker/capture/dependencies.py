"""The files and environment variables that a run depends on."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from qdqlint.report.installed import is_installed
from qdqlint.report.messages import Milestone
from qdqlint.report.stamps import digest, file_stamp, presence_stamp, settled_stamp
from qdqlint.worker.capture import accesses, listener
from qdqlint.worker.capture.writes import Writes

_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/run/", "/etc/")
_MOST_TESTS = 200
"""In one folder. Past that, as in a data set, its list of names stands for them all."""


class _Thread(threading.local):
    is_busy = False
    """Whether the files that it touches are touched by us."""


_thread = _Thread()


@contextlib.contextmanager
def own_access() -> Iterator[None]:
    """For files that are neither read nor written by the script, though they may lie in its project."""
    before, _thread.is_busy = _thread.is_busy, True
    try:
        yield
    finally:
        _thread.is_busy = before


class Dependencies:
    def __init__(self, project: str, refuse: Callable[[str], None], goal: Milestone | None) -> None:
        self._writes = Writes(project, goal, refuse)
        self._pid = os.getpid()
        self._stamps: dict[str, str] = {}
        self._presences: dict[str, str] = {}
        self._tests_by_folder: Counter[str] = Counter()
        self._written: set[str] = set()
        self._folders_made: set[str] = set()
        self._given_to_programs: set[str] = set()
        self._children = tempfile.TemporaryFile("w+b", buffering=0)  # noqa: SIM115
        """Where forked children, such as a data loader's, tell what they did."""
        self._heard_bytes = 0
        self._initial_environment: dict[str, str] = {}
        self.environment: dict[str, str] = {}

    @property
    def writes(self) -> Writes:
        self._hear_children()
        return self._writes

    def record(self) -> None:
        self._initial_environment = dict(os.environ)
        accesses.watch(self)

    def files(self) -> dict[str, str]:
        self._hear_children()
        with own_access():
            stamps = {path: self._as_left(path, stamp) for path, stamp in dict(self._presences).items()}
            stamps |= {
                path: file_stamp(path) for path in list(self._given_to_programs) if os.path.isfile(path)
            }
            stamps |= self._stamps
            return {path: stamp for path, stamp in stamps.items() if not _was_temporary(path)}

    def _as_left(self, path: str, stamp: str) -> str:
        """What the script tests for and then makes, such as a checkpoint, the next run may read."""
        if self._written.isdisjoint((path, *map(str, Path(path).parents))) and path not in self._folders_made:
            return stamp
        return file_stamp(path) if os.path.isfile(path) else presence_stamp(path)

    def read(self, name: Any) -> None:
        if (path := self._path(name)) and path not in self._stamps and path not in self._written:
            with own_access():
                if not (os.path.isdir(path) and _is_scratch(path)):
                    self._note("read", path, settled_stamp(path))

    def measured(self, name: Any) -> None:
        if path := self._path(name):
            with own_access():
                is_file = os.path.isfile(path)
            self.read(path) if is_file else self.tested(path, by_user=True)

    def tested(self, name: Any, by_user: bool) -> None:
        path = self._path(name)
        if not path or path in self._presences or path in self._written:
            return
        # Outside the project, libraries look for their own caches.
        if (folder := os.path.dirname(path)) in self._stamps or not (
            by_user or path.startswith(self._writes.project)
        ):
            return
        self._tests_by_folder[folder] += 1
        if self._tests_by_folder[folder] > _MOST_TESTS:
            self.read(folder)
        else:
            with own_access():
                self._note("tested", path, presence_stamp(path))

    def wrote(self, name: Any, replaces: bool = True) -> None:
        if path := self._path(name):
            self._check(path)
            # What the functions in the settings write, they have to write in a trial too.
            is_the_scripts = listener.current() is not None or os.getpid() != self._pid
            self._note("replaced" if replaces and is_the_scripts else "wrote", path)

    def made_folder(self, name: Any) -> None:
        """Does not count as written, since the next run will find the folder there."""
        if path := self._path(name):
            with own_access():
                is_new = not os.path.exists(path)
            if is_new:
                self._check(path)
                self._note("made", path)

    def started(self, words: list[str]) -> None:
        if listener.current():
            self._writes.start(os.path.basename(words[0]))
            self._given_to_programs.update(filter(None, map(self._path, words)))

    def read_variable(self, name: str) -> None:
        if name not in self.environment and name != "QDQLINT":
            self._note("variable", name, digest(self._initial_environment.get(name)))

    def _path(self, name: Any) -> str | None:
        """None for what is not the user's data."""
        if _thread.is_busy or not isinstance(name, str | bytes | os.PathLike):
            return None
        try:
            path = os.path.abspath(os.fsdecode(name))
        except FileNotFoundError:  # The working directory is gone, and with it all that it held.
            return None
        is_data = not (
            is_installed(path) or path.startswith(_NOT_DATA) or "__pycache__" in path or "\0" in path
        )
        return path if is_data else None

    def _check(self, path: str) -> None:
        with own_access():
            is_forbidden = self._writes.forbids(path)
        if is_forbidden and os.getpid() == self._pid:
            self._writes.refuse(path)
        elif is_forbidden:
            raise PermissionError(f"a run that qdqlint starts may not write {path}")

    def _note(self, deed: str, path: str, stamp: str = "") -> None:
        if os.getpid() != self._pid:
            self._children.write(os.fsencode(f"{deed}\0{path}\0{stamp}\0"))
        match deed:
            case "read":
                self._stamps.setdefault(path, stamp)
            case "tested":
                self._presences.setdefault(path, stamp)
            case "variable":
                self.environment.setdefault(path, stamp)
            case "made":
                self._folders_made.add(path)
            case _:
                self._written.add(path)
                self._writes.note(path, replaces=deed == "replaced")

    def _hear_children(self) -> None:
        if unheard := os.fstat(self._children.fileno()).st_size - self._heard_bytes:
            data = os.pread(self._children.fileno(), unheard, self._heard_bytes)
            fields = iter(data.split(b"\0")[:-1])
            for entry in zip(fields, fields, fields, strict=False):
                self._heard_bytes += sum(map(len, entry)) + len(entry)
                self._note(*map(os.fsdecode, entry))


def _was_temporary(path: str) -> bool:
    """Such as what a compiler wrote for the script, in a folder that is gone again."""
    return not os.path.exists(path) and any(
        _is_scratch(str(each)) and not each.exists() for each in Path(path).parents
    )


def _is_scratch(folder: str) -> bool:
    parent, name = os.path.split(folder)
    return folder == tempfile.gettempdir() or (parent == tempfile.gettempdir() and name.startswith("tmp"))
