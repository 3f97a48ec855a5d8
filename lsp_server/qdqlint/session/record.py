"""What the cache stores for a script."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from qdqlint.report import Report
from qdqlint.report.messages import Allowlist, Milestone, RunMetadata
from qdqlint.report.stamps import digest, has_changed, link_stamp
from qdqlint.session.disk import Texts, on_disk
from qdqlint.session.earlier import EarlierResults
from qdqlint.session.freshness.conditions import Conditions
from qdqlint.session.freshness.ignored import IgnoredChanges
from qdqlint.session.freshness.project_fingerprint import ProjectFingerprint, is_among
from qdqlint.session.search_record import SearchRecord
from qdqlint.source.anchors import anchors
from qdqlint.source.entry_points import conversion_lines
from qdqlint.source.yaml_source import source_of


@dataclass(frozen=True, slots=True)
class Record:
    """A run's report, with all that is needed to tell whether it is still fresh and to run it again."""

    report: Report
    metadata: RunMetadata
    conditions: Conditions
    created_at: float
    seed: int = 0
    until: str = "end"
    """`milestone` for a run that we started, `unfinished` for one that is not over, or `interrupted`."""
    milestone: Milestone | None = None
    """That of the last run that the user asked for."""
    earlier_sqnr_db: tuple[float | None, ...] = ()
    """The output SQNR of each conversion, in the run before this one."""
    trials: dict[str, Report] = field(default_factory=dict)
    """What the script gave with an edit, by the edit's digest."""
    searches: tuple[SearchRecord, ...] = ()
    """The last one of each conversion. They outlast the run that they started from."""
    signature: str = ""
    """Proves that this user asked for a run of `conditions.program`."""
    fingerprint: ProjectFingerprint | None = None
    """None behind a launcher."""
    allowlist: Allowlist | None = None
    """What the user's own run used, if the system cannot refuse writes."""
    unreached_failure: Report | None = None
    """The error of the user's last run, where that lies past the milestone at which this run ended."""
    earlier: EarlierResults | None = None

    def changed_text(self, texts: Texts) -> str | None:
        for path, text in self.report.sources.items():
            now = texts(path)
            if now is None or not anchors(source_of(path, text), now).same_meaning:
                return f"{os.path.basename(path)} changed"
        return None

    def changed_variables(self, env: dict[str, str], ignored: IgnoredChanges) -> Iterator[str]:
        """Those that were seen being read come first."""
        yield from (name for name, seen in self.metadata.environment.items() if digest(env.get(name)) != seen)
        if self.fingerprint:
            yield from self.fingerprint.changed_variables(env, ignored)

    def changed_files(self, ignored: IgnoredChanges) -> Iterator[str]:
        """Those that were seen being read come first. The user's code is held against its text instead."""
        metadata, sources = self.metadata, self.report.sources
        yield from (path for path, seen in metadata.links.items() if link_stamp(path) != seen)
        yield from (
            path for path, seen in metadata.files.items() if path not in sources and has_changed(path, seen)
        )
        if self.fingerprint:
            yield from (path for path in self.fingerprint.changed_files(ignored) if path not in sources)

    def changed_input(self, ignored: IgnoredChanges, trial: RunMetadata | None = None) -> str | None:
        """A file that has changed since the results, and that the script does not write itself."""
        seen = self.metadata
        own = seen.writes.paths | (trial.writes.paths if trial else set())
        if self.fingerprint:
            own |= {*self.fingerprint.outputs, *self.fingerprint.unseen_writes}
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
            len(conversion_lines(source_of(path, text))) == len(conversion_lines(on_disk(path)))
            for path, text in self.report.sources.items()
        )
