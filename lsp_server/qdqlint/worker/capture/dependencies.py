"""The files and environment variables that a run was seen to depend on, and the files that it wrote."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from qdqlint.report.installed import is_installed
from qdqlint.report.library_caches import library_caches
from qdqlint.report.messages import RunMetadata, Writes
from qdqlint.report.stamps import digest, file_stamp, is_within, link_stamp, presence_stamp, settled_stamp
from qdqlint.worker.capture import descriptors
from qdqlint.worker.capture.config_files import ConfigFiles
from qdqlint.worker.capture.file_hooks import file_hooks_off
from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.native_io import Intent
from qdqlint.worker.capture.run_state import state

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/dev/")
_MOST_TESTS = 200
"""In one folder. Past that, as in a data set, its list of names stands for them all."""

_Kind = Literal["read", "tested", "link", "variable", "written", "removed", "renamed to", "made"]


class Dependencies:
    """Collects what `accesses` sees, in this process and its forks, into the run's metadata.

    A `name` is whatever the script gave as a path.
    """

    def __init__(self, project: str, scratch: str | None, before_start: Callable[[str], None]) -> None:
        """`before_start` gets the name of each program that the script starts, and may raise."""
        self._project = project
        self._scratch = scratch
        self._before_start = before_start
        self._caches = library_caches(os.environ)
        self._pid = os.getpid()
        self._seen: dict[str, dict[str, str]] = {kind: {} for kind in get_args(_Kind)}
        self._tests_by_folder: Counter[str] = Counter()
        self.programs: dict[str, None] = {}
        self._given_to_programs: set[str] = set()
        self._forks = tempfile.TemporaryFile("w+b", buffering=0)  # noqa: SIM115
        """Where forked children, such as a data loader's, tell what they did."""
        descriptors.reserve(self._forks.fileno())
        self._read_bytes = 0
        self._initial_environment = dict(os.environ)

    def metadata(self) -> RunMetadata:
        self._read_notes_of_forks()
        seen = {kind: dict(each) for kind, each in self._seen.items()}
        with file_hooks_off():
            stamps = {path: self._as_left(path, stamp) for path, stamp in seen["tested"].items()}
            given = [path for path in list(self._given_to_programs) if os.path.isfile(path)]
            stamps |= {path: file_stamp(path) for path in given} | seen["read"]
            # A program that is given a file may have written it too, and a folder is not written whole.
            written = [path for path in seen["written"].keys() - given if not os.path.isdir(path)]
            writes = Writes(*map(_real_paths, (written, seen["removed"], seen["renamed to"])))
            files = {path: stamp for path, stamp in stamps.items() if not _was_temporary(path)}
        # A copy of the whole environment says nothing of which variables matter.
        is_copied = seen["variable"].keys() >= self._initial_environment.keys() - {"QDQLINT"}
        return RunMetadata(files, {} if is_copied else seen["variable"], links=seen["link"], writes=writes)

    def _as_left(self, path: str, stamp: str) -> str:
        """What the script tests for and then makes, such as a checkpoint, the next run may read."""
        if not (self._is_output(path) or path in self._seen["made"]):
            return stamp
        return file_stamp(path) if os.path.isfile(path) else presence_stamp(path)

    def _is_output(self, path: str) -> bool:
        removed, renamed = self._seen["removed"], self._seen["renamed to"]
        trees = _with_parents(path) if removed or renamed else ()
        return path in self._seen["written"] or any(each in removed or each in renamed for each in trees)

    def opened(self, name: Any, intent: Intent) -> None:
        if not (path := self._path(name)):
            return
        with file_hooks_off():
            state().part(ConfigFiles).opened(path, intent)
            if intent == "read":
                self._read(path)
                return
            # Libraries update their locks at any time.
            if intent == "update" and not any(is_within(path, cache) for cache in self._caches):
                self._read(path) if os.path.exists(path) else self.tested(path, by_user=True)
        self._note("written", path)

    def _read(self, path: str) -> None:
        # `save_pretrained` lists the folder that it has just made, and then fills it.
        is_new = not (path in self._seen["read"] or path in self._seen["made"] or self._is_output(path))
        if is_new and not (os.path.isdir(path) and _is_temp_folder(path)):
            self._note("read", path, settled_stamp(path))

    def asked_for_status(self, name: Any) -> None:
        if path := self._path(name):
            with file_hooks_off():
                self._read(path) if os.path.isfile(path) else self.tested(path, by_user=True)

    def tested(self, name: Any, by_user: bool) -> None:
        path = self._path(name)
        if not path or path in self._seen["tested"] or self._is_output(path):
            return
        # Outside the project, libraries look for their own caches.
        folder = os.path.dirname(path)
        if folder in self._seen["read"] or not (by_user or is_within(path, self._project)):
            return
        self._tests_by_folder[folder] += 1
        with file_hooks_off():
            if self._tests_by_folder[folder] > _MOST_TESTS:
                self._read(folder)
            else:
                self._note("tested", path, presence_stamp(path))

    def followed_link(self, name: Any) -> None:
        if (path := self._path(name)) and path not in self._seen["link"] and not self._is_output(path):
            with file_hooks_off():
                self._note("link", path, link_stamp(path))

    def replaced_tree(self, name: Any, is_removed: bool) -> None:
        """A file or a whole folder is removed, or else another is renamed to this."""
        if path := self._path(name):
            self._note("removed" if is_removed else "renamed to", path)

    def made_folder(self, name: Any) -> None:
        if path := self._path(name):
            with file_hooks_off():
                if not os.path.exists(path):
                    self._note("made", path)

    def started(self, words: list[str]) -> None:
        program = os.path.basename(words[0])
        self._before_start(program)
        if listener():
            self.programs[program] = None
            self._given_to_programs.update(filter(None, map(self._path, words)))

    def read_variable(self, name: str) -> None:
        if name not in self._seen["variable"] and name != "QDQLINT":
            self._note("variable", name, digest(self._initial_environment.get(name)))

    def _path(self, name: Any) -> str | None:
        """None for what is not the user's data."""
        if not isinstance(name, str | bytes | os.PathLike):
            return None
        with file_hooks_off():
            try:
                path = os.path.abspath(os.fsdecode(name))
            except FileNotFoundError:  # The working directory is gone, and with it all that it held.
                return None
            is_ours = self._scratch is not None and is_within(path, self._scratch)
            is_the_systems = path.startswith(_SYSTEM_FOLDERS) and not path.startswith("/dev/shm/")
            if is_ours or "\0" in path or "__pycache__" in path or is_installed(path):
                return None
        return None if is_the_systems and not is_within(path, self._project) else path

    def _note(self, kind: _Kind, key: str, stamp: str = "") -> None:
        if os.getpid() != self._pid:
            self._forks.write(os.fsencode(f"{kind}\0{key}\0{stamp}\0"))
        self._seen[kind].setdefault(key, stamp)

    def _read_notes_of_forks(self) -> None:
        if unread := os.fstat(self._forks.fileno()).st_size - self._read_bytes:
            data = os.pread(self._forks.fileno(), unread, self._read_bytes)
            fields = iter(data.split(b"\0")[:-1])
            for entry in zip(fields, fields, fields, strict=False):
                self._read_bytes += sum(map(len, entry)) + len(entry)
                kind, key, stamp = map(os.fsdecode, entry)
                self._seen[kind].setdefault(key, stamp)


def _real_paths(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({os.path.realpath(path) for path in paths if not _was_temporary(path)}))


def _with_parents(path: str) -> Iterator[str]:
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def _was_temporary(path: str) -> bool:
    """Such as what a compiler wrote for the script, in a folder that is gone again."""
    return not os.path.exists(path) and any(
        _is_temp_folder(str(each)) and not each.exists() for each in Path(path).parents
    )


def _is_temp_folder(folder: str) -> bool:
    parent, name = os.path.split(folder)
    return folder == tempfile.gettempdir() or (parent == tempfile.gettempdir() and name.startswith("tmp"))
