"""`check`, and `fix` after it, against the plain script by the wall clock."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.performance.row import Row

_CASES = Path(__file__).parents[1] / "fixing" / "cases"
_FIX_TARGET = 3.0


def rows_of(case: str, check_target: float | None = None) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        project = shutil.copytree(_CASES, Path(folder, "project"))
        environment = {**os.environ, "QDQLINT_CACHE_DIR": str(Path(folder, "cache"))}

        def timed(*command: str) -> tuple[float, str]:
            started = time.perf_counter()
            arguments = [sys.executable, *command, f"{case}.py"]
            done = subprocess.run(
                arguments, cwd=project, env=environment, capture_output=True, text=True, check=False
            )
            if done.returncode not in ((0, 1) if command else (0,)):
                raise RuntimeError(f"{arguments} failed:\n{done.stdout}{done.stderr}")
            return time.perf_counter() - started, done.stderr

        first_s, _ = timed()  # It may have to download the model, and to fill the page cache.
        check_s, _ = timed("-m", "qdqlint", "check")
        fix_s, progress = timed("-m", "qdqlint", "fix", "--diff", "--no-repairs")
        plain_s = min(first_s, timed()[0])
    if not (
        trials := len({line.split(":")[1] for line in progress.splitlines() if "qdqlint: Trial" in line})
    ):
        raise RuntimeError(f"`fix` ran no trial, so its time does not count:\n{progress}")

    def row(what: str, time_s: float, target: float) -> Row:
        measured = f"{time_s:.1f} s; the plain script {plain_s:.1f} s"
        return Row(what, measured, f"{time_s / plain_s:.2f}×", f"{target:g}×", time_s <= target * plain_s)

    checks = [row(f"First `check` of `{case}`", check_s, check_target)] if check_target else []
    return [
        *checks,
        row(f"`fix --no-repairs` of `{case}` after a `check`; trials: {trials}", fix_s, _FIX_TARGET),
    ]
