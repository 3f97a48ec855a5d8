"""A run's results, with all that is needed to tell whether they still hold."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from qdqlint import __version__
from qdqlint.report import Report
from qdqlint.report.messages import Measuring, Milestone, Receipt
from qdqlint.report.stamps import digest, file_stamp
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


@dataclass(frozen=True, slots=True)
class Conditions:
    python: str
    packages: str
    cwd: str
    variables: str
    measuring: Measuring
    version: str = __version__

    @staticmethod
    def of(settings: Settings, cwd: str) -> Conditions:
        python, env = interpreter(settings), environment(settings)
        variables = digest(repr([sorted(settings.env.items()), *map(env.get, _STEERING)]))
        return Conditions(python, packages_stamp(python), cwd, variables, settings.measuring)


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

    def changed_text(self, texts: Texts) -> str | None:
        for path, text in self.report.sources.items():
            now = texts(path)
            if now is None or not anchors(parsed(text), now).same_meaning:
                return f"{os.path.basename(path)} changed"
        return None

    def changed_surroundings(self, settings: Settings, cwd: str) -> str | None:
        now, then = Conditions.of(settings, cwd), self.conditions
        differences = {
            "the interpreter changed": now.python != then.python,
            "installed packages changed": (now.packages, now.version) != (then.packages, then.version),
            "the working directory changed": now.cwd != then.cwd,
            "the environment changed": now.variables != then.variables,
            "the measuring settings changed": now.measuring != then.measuring,
        }
        env = environment(settings)
        variables = (
            f"${name} changed"
            for name, seen in self.receipt.environment.items()
            if digest(env.get(name)) != seen
        )
        files = (
            f"{os.path.basename(path)} changed"
            for path, seen in self.receipt.files.items()
            if file_stamp(path) != seen
        )
        reasons = (reason for reason, differs in differences.items() if differs)
        return next(reasons, None) or next(variables, None) or next(files, None)
