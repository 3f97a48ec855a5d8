"""Runs a module in a process of its own, and times it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Times:
    wall_s: float
    cpu_s: float

    def __str__(self) -> str:
        return f"{self.wall_s:.0f} s, CPU {self.cpu_s:.0f} s"


def run(
    *command: str | Path,
    stdin: str = "",
    cwd: Path = ROOT,
    statuses: Collection[int] = (0,),
    **variables: str,
) -> tuple[str, Times]:
    """Gives the command's stdout. Its stderr is shown only if it fails."""
    start, cpu_start = time.perf_counter(), _children_cpu_s()
    done = subprocess.run(
        command, input=stdin, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode not in statuses or not done.stdout:
        raise RuntimeError(f"{' '.join(map(str, command))} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout, Times(time.perf_counter() - start, _children_cpu_s() - cpu_start)


def ask(
    module: str, request: object, python: str | Path = sys.executable, **variables: str
) -> tuple[Any, Times]:
    """For a module of this package that reads JSON, and prints JSON as its last line."""
    stdout, times = run(python, "-m", f"{__package__}.{module}", stdin=json.dumps(request), **variables)
    return json.loads(stdout.splitlines()[-1]), times


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system
