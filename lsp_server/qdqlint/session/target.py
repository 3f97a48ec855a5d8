"""What to run, and how."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from qdqlint.session.remote import paths
from qdqlint.session.remote.launcher import launcher_of, python_beside_torchrun
from qdqlint.settings import Settings


@dataclass(frozen=True, slots=True)
class Target:
    """The script, or the module of `python -m`, that a session runs."""

    script: str
    """Absolute. For a module, the file that it most likely is."""
    module: str | None = None

    @staticmethod
    def of_script(path: str) -> Target:
        return Target(os.path.realpath(path))

    @staticmethod
    def of_module(name: str, cwd: str) -> Target:
        bases = [Path(cwd, root, *name.split(".")) for root in ("", "src")]
        files = [file for base in bases for file in (base / "__main__.py", base.with_name(f"{base.name}.py"))]
        return Target(os.path.realpath(next((file for file in files if file.is_file()), files[1])), name)


def interpreter(settings: Settings) -> str:
    python = settings.python or python_beside_torchrun(settings)
    if launcher_of(settings):
        return paths.setting_there(python or "python3", paths.to_remote(settings.path_map))
    python = python or sys.executable
    return os.path.abspath(shutil.which(python) or python)


def environment(settings: Settings) -> dict[str, str]:
    """What the script gets from this side."""
    return dict(settings.env) if launcher_of(settings) else {**os.environ, **settings.env}
