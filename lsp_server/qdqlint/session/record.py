"""A run's results, with all that is needed to tell whether they still hold."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from qdqlint import __version__
from qdqlint.report import Report
from qdqlint.report.messages import MeasureSettings, Milestone, Precedent, RunMetadata
from qdqlint.report.stamps import digest, has_changed, link_stamp
from qdqlint.session.launcher import is_a_rank, launcher_of, torchrun_of
from qdqlint.session.left_out import LeftOut
from qdqlint.session.packages import own_code_stamp, packages_stamp
from qdqlint.session.searches import Searched
from qdqlint.session.surroundings import Surroundings
from qdqlint.session.target import environment, interpreter
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.text import Source, parsed

Texts = Callable[[str], Source | None]
"""The current text of a file: the editor's where it is open, else the disk's."""

_RECENT_S = 5.0
"""Long enough to show a run's own results."""


@dataclass(frozen=True, slots=True)
class Conditions:
    """The interpreter, the settings and the qdqlint that a run was made with."""

    python: str
    packages: str
    cwd: str
    variables: str
    """A digest of the `env` setting."""
    measuring: MeasureSettings
    version: str = __version__
    launch: str = ""
    """A digest of the launcher and of torchrun's arguments, if there are any."""
    program: str = ""
    """A digest of every setting that chooses which code runs."""
    own_code: str = ""

    @staticmethod
    def of(settings: Settings, cwd: str) -> Conditions:
        python, variables = interpreter(settings), digest(repr(sorted(settings.env.items())))
        packages = "" if launcher_of(settings) else packages_stamp(python)
        launch, program = launch_of(settings), program_of(settings, cwd)
        return Conditions(
            python,
            packages,
            str(cwd),
            variables,
            settings.measuring,
            __version__,
            launch,
            program,
            own_code_stamp(),
        )


def program_of(settings: Settings, cwd: str) -> str:
    functions = settings.inputs, settings.metric, settings.candidates, settings.loss
    where = interpreter(settings), cwd, launch_of(settings)
    return digest(repr((where, sorted(settings.env.items()), settings.args, functions)))


def launch_of(settings: Settings) -> str:
    launcher, torchrun = launcher_of(settings), torchrun_of(settings)
    ranks = os.environ.get("WORLD_SIZE") if is_a_rank() else None
    is_plain = launcher is None and torchrun is None and ranks is None
    return "" if is_plain else digest(repr((launcher, torchrun, ranks)))


@dataclass(frozen=True, slots=True)
class Record:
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
    """The output SQNR of each run, the time before."""
    trials: dict[str, Report] = field(default_factory=dict)
    """What the script gave with an edit, by the edit's digest."""
    searches: tuple[Searched, ...] = ()
    """The last one of each conversion. They outlast the run that they started from."""
    consent: str = ""
    """Proves that this user asked for a run of `conditions.program`."""
    witnessed_at: float = field(default=0.0, compare=False)
    """When this process last saw the files on a launcher's side. It is 0 in what comes from the cache."""
    surroundings: Surroundings | None = None
    """None behind a launcher."""
    precedent: Precedent | None = None
    """What the user's own run did, if the system cannot refuse writes."""

    def changed_text(self, texts: Texts) -> str | None:
        for path, text in self.report.sources.items():
            now = texts(path)
            if now is None or not anchors(parsed(text), now).same_meaning:
                return f"{os.path.basename(path)} changed"
        return None

    def changed_surroundings(self, settings: Settings, cwd: str, left_out: LeftOut) -> str | None:
        now, then = Conditions.of(settings, cwd), self.conditions
        differences = {
            "the launcher or the ranks changed": now.launch != then.launch,
            "the interpreter changed": now.python != then.python,
            "qdqlint changed": now.own_code != then.own_code,
            "installed packages changed": now.packages != then.packages,
            "the working directory changed": now.cwd != then.cwd,
            "the environment changed": now.variables != then.variables,
            "the measuring settings changed": now.measuring != then.measuring,
        }
        reason = next((reason for reason, differs in differences.items() if differs), None)
        if launcher_of(settings):
            # Only the launcher could tell, and it is not started without being asked.
            is_recent = 0 <= time.time() - self.witnessed_at < _RECENT_S
            return reason or (None if is_recent else "files on the launcher's side may have changed")
        variables = (f"${name} changed" for name in self._changed_variables(environment(settings), left_out))
        files = (f"{os.path.basename(path)} changed" for path in self.changed_files(left_out))
        return reason or next(variables, None) or next(files, None)

    def _changed_variables(self, env: dict[str, str], left_out: LeftOut) -> Iterator[str]:
        yield from (name for name, seen in self.metadata.environment.items() if digest(env.get(name)) != seen)
        if self.surroundings:
            yield from self.surroundings.changed_variables(env, left_out)

    def changed_files(self, left_out: LeftOut) -> Iterator[str]:
        """Those that were seen being read come first. The user's code is held against its text instead."""
        metadata, sources = self.metadata, self.report.sources
        yield from (path for path, seen in metadata.links.items() if link_stamp(path) != seen)
        yield from (
            path for path, seen in metadata.files.items() if path not in sources and has_changed(path, seen)
        )
        if self.surroundings:
            yield from (path for path in self.surroundings.changed_files(left_out) if path not in sources)
