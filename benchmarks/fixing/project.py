"""Runs `qdqlint fix` on a copy of a script."""

from __future__ import annotations

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.fixing.processes import Times, run
from benchmarks.fixing.script import MAIN, Script


@dataclass(frozen=True)
class Fixed:
    script: Script
    title: str
    times: Times
    run: dict[str, Any]
    """As in the JSON that `fix` prints."""


class Project:
    """A script in a folder, with a cache that starts empty. So only the first fix includes the analysis."""

    def __init__(self, script: Script, folder: Path) -> None:
        self._script = script
        self._folder, self._cache = folder / "project", folder / "cache"
        self._folder.mkdir()

    def fix(self, *flags: str) -> Fixed:
        """Each fix starts from the original script."""
        self._reset()
        command = sys.executable, "-m", "qdqlint", "fix", MAIN, "--format", "json", *flags
        stdout, times = run(*command, cwd=self._folder, statuses=(0, 1), QDQLINT_CACHE_DIR=str(self._cache))
        result = json.loads(stdout)
        print(f"fix {' '.join(flags)}", *result["summary"], sep="\n    ", file=sys.stderr)
        title = result["runs"][0]["title"] if result["written"] else "no edit"
        return Fixed(self._script.as_now_in(self._folder), title, times, result["runs"][0])

    def fix_with_only(self, formats: Sequence[str], max_size: str) -> Fixed:
        fixed = self.fix("--weight-formats", ",".join(formats), "--max-size", max_size, "--no-repairs")
        if fixed.run["after"]["float_layers"] != fixed.run["before"]["float_layers"]:
            raise RuntimeError("the plan returns a layer to float, which the other side may not")
        return fixed

    def _reset(self) -> None:
        for path in self._folder.glob("*.py"):
            path.unlink()
        self._script.write(self._folder)


@contextlib.contextmanager
def project_of(script: Script) -> Iterator[Project]:
    with tempfile.TemporaryDirectory() as folder:
        yield Project(script, Path(folder))


def growth(start_bytes: int, most_bytes: int) -> str:
    """A value for `--max-size`. As a change, it does not depend on which float tensors are counted."""
    return f"+{max(0, most_bytes - start_bytes)}"
