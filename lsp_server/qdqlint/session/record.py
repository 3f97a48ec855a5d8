"""What the cache stores for a script."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from qdqlint.fixes.search import SearchRecord
from qdqlint.report import Report
from qdqlint.report.messages import Allowlist, Milestone, RunMetadata
from qdqlint.report.stamps import digest, has_changed, link_stamp
from qdqlint.session.disk import Texts, on_disk
from qdqlint.session.freshness.conditions import Conditions
from qdqlint.session.freshness.ignored import IgnoredChanges
from qdqlint.session.freshness.project_fingerprint import ProjectFingerprint, is_among
from qdqlint.session.remote.launcher import launcher_of
from qdqlint.session.target import environment
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.entry_points import conversion_lines
from qdqlint.source.text import parsed

_RECENT_S = 5.0
"""Long enough to show a run's own results."""


@dataclass(frozen=True, slots=True)
class Record:
    """A run's report, with all that is needed to tell whether it is still fresh and to run it again."""

    report: Report
    metadata: RunMetadata
    conditions: Conditions
    created_at: float
    seed: int = 0
    until: str = "end"
    """`milestone` for a run that we started, and `unfinished` for one that is not over."""
    milestone: Milestone | None = None
    """That of the last run that the user asked for."""
    earlier_sqnr_db: tuple[float | None, ...] = ()
    """The output SQNR of each conversion, in the run before this one."""
    trials: dict[str, Report] = field(default_factory=dict)
    """What the script gave with an edit, by the edit's digest."""
    searches: tuple[SearchRecord, ...] = ()
    """The last one of each conversion. They outlast the run that they started from."""
    consent: str = ""
    """Proves that this user asked for a run of `conditions.program`."""
    witnessed_at: float = field(default=0.0, compare=False)
    """When this process last saw the files on a launcher's side. It is 0 in what comes from the cache."""
    surroundings: ProjectFingerprint | None = None
    """None behind a launcher."""
    precedent: Allowlist | None = None
    """What the user's own run did, if the system cannot refuse writes."""

    def changed_text(self, texts: Texts) -> str | None:
        for path, text in self.report.sources.items():
            now = texts(path)
            if now is None or not anchors(parsed(text), now).same_meaning:
                return f"{os.path.basename(path)} changed"
        return None

    def change_outside_code(self, settings: Settings, cwd: str, ignored: IgnoredChanges) -> str | None:
        reason = Conditions.of(settings, cwd).difference(self.conditions)
        if launcher_of(settings):
            # Only the launcher could tell, and it is not started without being asked.
            is_recent = 0 <= time.time() - self.witnessed_at < _RECENT_S
            return reason or (None if is_recent else "files on the launcher's side may have changed")
        variables = (f"${name} changed" for name in self._changed_variables(environment(settings), ignored))
        files = (f"{os.path.basename(path)} changed" for path in self.changed_files(ignored))
        return reason or next(variables, None) or next(files, None)

    def _changed_variables(self, env: dict[str, str], ignored: IgnoredChanges) -> Iterator[str]:
        yield from (name for name, seen in self.metadata.environment.items() if digest(env.get(name)) != seen)
        if self.surroundings:
            yield from self.surroundings.changed_variables(env, ignored)

    def changed_files(self, ignored: IgnoredChanges) -> Iterator[str]:
        """Those that were seen being read come first. The user's code is held against its text instead."""
        metadata, sources = self.metadata, self.report.sources
        yield from (path for path, seen in metadata.links.items() if link_stamp(path) != seen)
        yield from (
            path for path, seen in metadata.files.items() if path not in sources and has_changed(path, seen)
        )
        if self.surroundings:
            yield from (path for path in self.surroundings.changed_files(ignored) if path not in sources)

    def changed_input(self, ignored: IgnoredChanges, trial: RunMetadata | None = None) -> str | None:
        """A file that has changed since the results, and that the script does not write itself."""
        seen = self.metadata
        own = seen.writes.paths | (trial.writes.paths if trial else set())
        if self.surroundings:
            own |= {*self.surroundings.outputs, *self.surroundings.unseen_writes}
            changed: Iterable[str] = self.changed_files(ignored)
        else:  # Behind a launcher, only the trial has seen the files.
            stamps = trial.files if trial else {}
            changed = (path for path in stamps.keys() & seen.files.keys() if stamps[path] != seen.files[path])
        folders = {os.path.dirname(path) for path in own}
        return next((path for path in changed if not is_among(path, own) and path not in folders), None)

    def has_milestone_for(self, now: Conditions) -> bool:
        """Whether a run that ends at the milestone would still see all that the script converts."""
        if self.until not in ("end", "milestone") or self.report.failure:
            return False
        return (self.conditions.program, self.conditions.measuring) == (now.program, now.measuring) and all(
            len(conversion_lines(parsed(text))) == len(conversion_lines(on_disk(path)))
            for path, text in self.report.sources.items()
        )
