"""How a worker is started: here, or by a command of the user's on a machine that has none of our code."""

from __future__ import annotations

import json
import os
import shlex
import zlib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import msgpack

import qdqlint
from qdqlint.settings import Settings

GREETING = b"qdqlint awaits its code\n"
"""The bootstrap's. The shell before it may have read ahead, so nothing more is sent until this has come."""
_PACKAGE = Path(qdqlint.__file__).parent
_STAYS_HERE = {"cli", "fixes", "page", "server", "session", "source"}


@dataclass(frozen=True, slots=True)
class Launcher:
    """The user's command, such as `ssh host`, that starts a worker on another machine."""

    words: tuple[str, ...]
    path_map: dict[str, str] = field(default_factory=dict)

    @property
    def command(self) -> list[str]:
        """ssh hands its words to a shell, and srun and docker do not. One plain word suits them all."""
        return [*self.words, "sh"]

    def script(self, python: str, env: dict[str, str], cwd: str) -> bytes:
        """For the stdin of that `sh`, where the values of variables do not show in a list of processes."""
        bootstrap = (_PACKAGE / "worker" / "bootstrap.py").read_text(encoding="utf-8")
        steps = [
            f"cd {_quoted_path(cwd)} 2>/dev/null",  # The worker has better words for a missing folder.
            *(f"export {shlex.quote(f'{name}={value}')}" for name, value in env.items()),
            f"exec {_quoted_path(python)} -c {shlex.quote(bootstrap)}",
        ]
        return "".join(f"{step}\n" for step in steps).encode("utf-8", "surrogateescape")

    def __str__(self) -> str:
        return shlex.join(self.words)


def launcher_of(settings: Settings) -> Launcher | None:
    words = settings.launcher[: _torchrun_at(settings)]
    return Launcher(words, settings.path_map) if words else None


def torchrun_of(settings: Settings) -> tuple[str, ...] | None:
    """torchrun's arguments. It may also stand at the end of `launcher`, where people expect it."""
    at = _torchrun_at(settings)
    return settings.torchrun if at is None else (*settings.launcher[at + 1 :], *(settings.torchrun or ()))


def python_beside_torchrun(settings: Settings) -> str | None:
    at = _torchrun_at(settings)
    folder = "" if at is None else os.path.dirname(settings.launcher[at])
    return f"{folder}/python" if folder else None


def is_a_rank() -> bool:
    """Whether torchrun has started qdqlint itself."""
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def _torchrun_at(settings: Settings) -> int | None:
    names = [os.path.basename(word) for word in settings.launcher]
    return names.index("torchrun") if "torchrun" in names else None


def _quoted_path(path: str) -> str:
    return f'"$HOME"{shlex.quote(path[1:])}' if f"{path}/".startswith("~/") else shlex.quote(path)


@cache
def bundle() -> bytes:
    """The worker's source with the pure-Python half of msgpack, as `worker/bootstrap.py` reads it."""
    files = {"_qdqlint_msgpack/__init__.py": ""}
    for name in ("exceptions.py", "ext.py", "fallback.py"):
        files[f"_qdqlint_msgpack/{name}"] = Path(msgpack.__file__).with_name(name).read_text(encoding="utf-8")
    for file in _PACKAGE.rglob("*.py"):
        relative = file.relative_to(_PACKAGE)
        if relative.parts[0] not in _STAYS_HERE:
            files[f"qdqlint/{relative.as_posix()}"] = file.read_text(encoding="utf-8")
    packed = zlib.compress(json.dumps(files).encode())
    return len(packed).to_bytes(4, "big") + packed
