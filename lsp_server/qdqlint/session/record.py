"""A run's results, with all that is needed to tell whether they still hold."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qdqlint import __version__
from qdqlint.report import Report
from qdqlint.report.messages import Measuring, Milestone, Receipt
from qdqlint.report.stamps import digest, has_changed
from qdqlint.session.launcher import is_a_rank, launcher_of, torchrun_of
from qdqlint.session.packages import packages_stamp
from qdqlint.session.searches import Searched
from qdqlint.session.target import environment, interpreter
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.text import Source, parsed

Texts = Callable[[str], Source | None]
"""The current text of a file: the editor's where it is open, else the disk's."""

_STEERING = ("PYTHONPATH", "CUDA_VISIBLE_DEVICES")
"""They change a run although no user code reads them."""
_RECENT_S = 5.0
"""Long enough to show a run's own results."""


@dataclass(frozen=True, slots=True)
class Conditions:
    python: str
    packages: str
    cwd: str
    variables: str
    measuring: Measuring
    version: str = __version__
    launch: str = ""
    """A digest of the launcher and of torchrun's arguments, if there are any."""
    program: str = ""
    """A digest of every setting that chooses which code runs."""

    @staticmethod
    def of(settings: Settings, cwd: str) -> Conditions:
        python, env = interpreter(settings), environment(settings)
        variables = digest(repr([sorted(settings.env.items()), *map(env.get, _STEERING)]))
        packages = "" if launcher_of(settings) else packages_stamp(python)
        launch, program = launch_of(settings), program_of(settings, cwd)
        return Conditions(
            python, packages, str(cwd), variables, settings.measuring, launch=launch, program=program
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
    receipt: Receipt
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

    def changed_text(self, texts: Texts) -> str | None:
        for path, text in self.report.sources.items():
            now = texts(path)
            if now is None or not anchors(parsed(text), now).same_meaning:
                return f"{os.path.basename(path)} changed"
        return None

    def changed_surroundings(self, settings: Settings, cwd: str) -> str | None:
        now, then = Conditions.of(settings, cwd), self.conditions
        differences = {
            "the launcher or the ranks changed": now.launch != then.launch,
            "the interpreter changed": now.python != then.python,
            "installed packages changed": (now.packages, now.version) != (then.packages, then.version),
            "the working directory changed": now.cwd != then.cwd,
            "the environment changed": now.variables != then.variables,
            "the measuring settings changed": now.measuring != then.measuring,
        }
        reason = next((reason for reason, differs in differences.items() if differs), None)
        if launcher_of(settings):
            # Only the launcher could tell, and it is not started without being asked.
            is_recent = 0 <= time.time() - self.witnessed_at < _RECENT_S
            return reason or (None if is_recent else "files on the launcher's side may have changed")
        env = environment(settings)
        variables = (
            f"${name} changed"
            for name, seen in self.receipt.environment.items()
            if digest(env.get(name)) != seen
        )
        files = (
            f"{os.path.basename(path)} changed"
            for path, seen in self.receipt.files.items()
            if path not in self.report.sources and has_changed(path, seen)
        )
        return reason or next(variables, None) or next(files, None)
