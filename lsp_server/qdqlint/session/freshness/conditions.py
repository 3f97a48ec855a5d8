"""The conditions of a run beside the project's files: the interpreter, its packages and the settings."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import qdqlint
from qdqlint import __version__
from qdqlint.report.messages import MeasureSettings
from qdqlint.report.stamps import digest, file_stamp
from qdqlint.session.remote.launcher import is_a_rank, launcher_of, torchrun_of
from qdqlint.session.target import interpreter
from qdqlint.settings import Settings

_SITES = ("lib*/python3*/*-packages", "local/lib/python3*/*-packages", "Lib/site-packages")
_CHANGES = {
    "launch": "the launcher or the ranks changed",
    "python": "the interpreter changed",
    "own_code": "qdqlint changed",
    "packages": "installed packages changed",
    "cwd": "the working directory changed",
    "variables": "the environment changed",
    "measuring": "the measuring settings changed",
}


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
        digests = _launch_of(settings), program_of(settings, cwd), own_code_stamp()
        return Conditions(python, packages, str(cwd), variables, settings.measuring, __version__, *digests)

    def difference(self, other: Conditions) -> str | None:
        return next(
            (text for name, text in _CHANGES.items() if getattr(self, name) != getattr(other, name)), None
        )


def program_of(settings: Settings, cwd: str) -> str:
    functions = settings.inputs, settings.metric, settings.candidates, settings.loss
    where = interpreter(settings), cwd, _launch_of(settings)
    return digest(repr((where, sorted(settings.env.items()), settings.args, functions)))


def _launch_of(settings: Settings) -> str:
    launcher, torchrun = launcher_of(settings), torchrun_of(settings)
    ranks = os.environ.get("WORLD_SIZE") if is_a_rank() else None
    is_plain = launcher is None and torchrun is None and ranks is None
    return "" if is_plain else digest(repr((launcher, torchrun, ranks)))


def packages_stamp(python: str) -> str:
    """Does not start the interpreter: a distribution's folder has its version in its name."""
    folder = Path(python).parent
    prefixes = (folder.parent, folder, Path(os.path.expanduser("~/.local")))
    sites = sorted(site for prefix in prefixes for pattern in _SITES for site in prefix.glob(pattern))
    return digest("\n".join(file_stamp(str(path)) for path in (python, *sites)))


@cache
def own_code_stamp() -> str:
    """By content, so that the extension's copy of qdqlint shares results with an installed one."""
    code = hashlib.sha256()
    for name, path in sorted(_python_files(os.path.dirname(qdqlint.__file__))):
        with open(path, "rb", buffering=0) as file:
            text = file.read()
        code.update(name.encode() + (text.replace(b"\r\n", b"\n") if b"\r" in text else text))
    return code.hexdigest()[:32]


def _python_files(folder: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each one's name within the package, and its path. `Path.rglob` takes several times as long."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                yield prefix + entry.name, entry.path
            elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
                yield from _python_files(entry.path, f"{prefix}{entry.name}/")
