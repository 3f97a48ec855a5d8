"""All that a run could have depended on without being seen to: the project's files and the environment."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from qdqlint.report import Report
from qdqlint.report.messages import Request, Results, Writes
from qdqlint.report.stamps import digest, file_stamp, is_within
from qdqlint.session.freshness.ignored import IgnoredChanges
from qdqlint.session.freshness.snapshot import Snapshot
from qdqlint.source.text import parsed

_LONGEST_PATH = 1024
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/")
_VARIABLE = re.compile(r"""(?:["'$]|\$\{|%)([A-Z][A-Z0-9_]+)\b""")


@dataclass(frozen=True, slots=True)
class ProjectFingerprint:
    """The project's files and the environment as a run found them, stored with its results."""

    project: Snapshot = field(default_factory=Snapshot)
    named: dict[str, str] = field(default_factory=dict)
    """The stamps of the other files that the script names."""
    outputs: tuple[str, ...] = ()
    """The files and folders that the script, or we, were seen to write."""
    unseen_writes: tuple[str, ...] = ()
    """The files that changed during the user's run, by nobody whom we saw."""
    variables: dict[str, str] = field(default_factory=dict)
    """A digest of each value."""
    watched_variables: tuple[str, ...] = ()
    """These count although they are left out: the user's code names them, or starts programs by them."""

    def with_own_streams(self, ignored: IgnoredChanges) -> ProjectFingerprint:
        """So that the file of `> findings.txt` is still known as ours when another command runs."""
        if not any(map(os.path.isfile, (1, 2))):
            return self
        streams = _own_streams(self.project.again(ignored.is_tool_folder))
        return dataclasses.replace(self, outputs=tuple(sorted({*self.outputs, *streams})))

    def changed_variables(self, env: Mapping[str, str], ignored: IgnoredChanges) -> Iterator[str]:
        for name in sorted(self.variables.keys() | env.keys() | set(self.watched_variables)):
            counts = name in self.watched_variables or not ignored.has_variable(name)
            if counts and digest(env.get(name)) != self.variables.get(name, digest(None)):
                yield name

    def changed_files(self, ignored: IgnoredChanges) -> Iterator[str]:
        now = self.project.again(ignored.has_file)
        outputs = {*self.outputs, *_own_streams(self.project), *_own_streams(now)}
        for name in self.project.differences(now):
            path = self.project.path(name)
            # The `ignore-changes` setting may have grown since.
            is_emptied = os.path.isfile(path) and not os.path.getsize(path)
            is_link = os.path.islink(path) or self.project.stamps.get(name, "").startswith("->")
            is_ignored = name not in now.stamps and not (is_emptied or is_link) and ignored.has_path(path)
            if not (is_ignored or is_among(path, outputs)):
                yield path
        yield from (path for path, stamp in self.named.items() if file_stamp(path) != stamp)


class Fingerprinter:
    """Looks at the project before a run and after it, to tell the run's inputs from its outputs."""

    def __init__(
        self,
        request: Request,
        env: Mapping[str, str],
        ignored: IgnoredChanges,
        earlier: ProjectFingerprint | None,
    ) -> None:
        root, self._may_write = os.path.realpath(request.project), not request.is_protected
        self._request = request
        self._ignored = ignored
        self._earlier = earlier or ProjectFingerprint()
        self._variables = {name: digest(value) for name, value in env.items()}
        self._started_at = time.time()
        self._before = Snapshot.take(root, ignored.has_file)
        self._all_before = Snapshot.take(root, ignored.is_tool_folder) if self._may_write else Snapshot()

    def fingerprint(self, results: Results) -> ProjectFingerprint:
        request, before, earlier, metadata = self._request, self._before, self._earlier, results.metadata
        after = before.again(self._ignored.has_file)
        is_whole = self._may_write and not request.stop_at and request.until == "end"
        written = metadata.writes.paths
        outputs = {*written, *_own_streams(after)}
        if not is_whole:  # The script writes more than this run did.
            outputs.update(earlier.outputs)
        changed = [name for name in before.differences(after) if not is_among(before.path(name), outputs)]
        stamps = dict(before.stamps)
        for name in changed if self._may_write else ():
            # A file that is new, or changes during two runs in a row, is taken for the script's output.
            if name not in stamps or before.path(name) in earlier.unseen_writes:
                stamps.pop(name, None)
                stamps |= {name: after.stamps[name]} if name in after.stamps else {}
        named = [
            path
            for path in _named_paths(results.report, request)
            if os.path.isfile(path) and not is_within(path, before.root) and not is_among(path, outputs)
        ]
        words = {word for text in results.report.sources.values() for word in _VARIABLE.findall(text)}
        return ProjectFingerprint(
            dataclasses.replace(before, stamps=stamps),
            {path: file_stamp(path) for path in named if path not in results.report.sources},
            tuple(sorted(path for path in outputs if path in written or os.path.lexists(path))),
            tuple(map(before.path, changed)) if self._may_write else earlier.unseen_writes,
            self._variables,
            tuple(sorted(filter(self._ignored.has_variable, words - {"QDQLINT"})))
            + ("PATH",) * bool(metadata.milestone.programs),
        )

    def unredirectable_write(self, results: Results) -> str | None:
        """A file that changed during the run, and not through any call that we can redirect."""
        request, before, writes = self._request, self._all_before, results.metadata.writes
        after = before.again(self._ignored.is_tool_folder)
        changed = [before.path(name) for name in before.differences(after)]
        for named in (request.cwd, *_named_paths(results.report, request)):
            if not is_within(named, before.root):
                changed += (path for path in self._files_at(named) if self._is_recent(path))
        known = {*results.report.sources, *_own_streams(after)}
        return next((path for path in changed if path not in known and not _explains(writes, path)), None)

    def _files_at(self, path: str) -> list[str]:
        if os.path.isfile(path):
            return [path]
        if os.path.dirname(path) == path or path == os.path.realpath(tempfile.gettempdir()):
            return []
        holds_more = is_within(self._before.root, path) or is_within(os.path.expanduser("~"), path)
        snapshot = Snapshot.take(path, lambda each, is_folder: is_folder and holds_more)
        return [snapshot.path(name) for name in snapshot.stamps]

    def _is_recent(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            return max(status.st_mtime, status.st_ctime) >= self._started_at
        return False


def _named_paths(report: Report, request: Request) -> list[str]:
    """The real paths that the script's text and arguments name, and that native code may open unseen.

    A name without a folder is left to the project's snapshot.
    """
    nodes = (node for source in report.sources.values() for node in parsed(source).nodes)
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    texts = {*request.args, *(each for each in strings if len(each) < _LONGEST_PATH and "\n" not in each)}
    words = texts | {word for text in texts for word in text.replace("=", " ").split()}
    names = (os.path.expanduser(word) for word in words if "/" in word or os.sep in word or word == os.pardir)
    bases = {request.cwd, os.path.dirname(report.script)}
    paths = {os.path.join(base, name) for name in names for base in bases}
    real = {os.path.realpath(path) for path in paths if os.path.isfile(path) or os.path.isdir(path)}
    return sorted(path for path in real if not path.startswith(_SYSTEM_FOLDERS))


def _own_streams(project: Snapshot) -> list[str]:
    """The project's files that our own output goes to, as under `> findings.txt`."""
    found = []
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            paths = (
                project.path(name)
                for name, stamp in project.stamps.items()
                if stamp.endswith(f":{status.st_ino}")
            )
            found += [path for path in paths if os.path.samestat(os.stat(path), status)]
    return found


def is_among(path: str, outputs: Set[str]) -> bool:
    """Whether it is one of them, or lies in one."""
    real = Path(os.path.realpath(path)) if not os.path.islink(path) else Path(path)
    return not outputs.isdisjoint(map(str, (real, *real.parents)))


def _explains(writes: Writes, path: str) -> bool:
    if not os.path.lexists(path):
        return is_among(path, writes.paths)
    if os.path.isdir(path) and not os.path.islink(path):  # One that was not scanned.
        return any(os.path.dirname(each) == path for each in writes.paths)
    return os.path.realpath(path) in writes.written or is_among(path, set(writes.renamed_to))
