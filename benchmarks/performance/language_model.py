"""The peak memory of a language model under `quantize_`, checked against run plainly. Needs Linux."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.performance.row import Row

SCRIPT = Path(__file__).parents[2] / "examples" / "smollm2" / "quantize.py"
_TARGET = 1.3
_POLL_S = 0.1


@dataclass(frozen=True)
class Usage:
    """Resident memory, which counts the pages of mapped files too."""

    own_mb: float
    largest_mb: float
    """That of the largest process among this one and its descendants."""
    cpu_s: float
    code: int
    stdout: str
    stderr: str


def rows() -> list[Row]:
    plain, checked = plain_usage(SCRIPT), checked_usage(SCRIPT)
    ours_mb = checked.largest_mb + checked.own_mb
    ratio = ours_mb / plain.largest_mb
    return [
        Row(
            "A language model under `quantize_`, peak memory",
            f"{ours_mb:,.0f} MB against the plain script's {plain.largest_mb:,.0f} MB",
            f"{ratio:.2f}×",
            f"at most {_TARGET}×",
            ratio <= _TARGET,
        )
    ]


def plain_usage(script: Path, python: Path | str = sys.executable) -> Usage:
    usage = _usage([str(python), str(script)])
    if usage.code:
        raise RuntimeError(f"{script} failed:\n{usage.stderr}")
    return usage


def checked_usage(script: Path, cache: Path | None = None) -> Usage:
    """Its largest process is the worker. The results stay in `cache`, if that is given."""
    usage = _usage([sys.executable, "-m", "qdqlint", "check", "--format", "json", str(script)], cache)
    if usage.code not in (0, 1):
        raise RuntimeError(f"qdqlint could not analyze {script}:\n{usage.stderr}\n{usage.stdout}")
    layers = [layer for run in json.loads(usage.stdout)["runs"] for layer in run["layers"]]
    if not any(layer["candidates"] for layer in layers) or not any(layer["impact"] for layer in layers):
        raise RuntimeError("The check measured no candidates or no impact, so its peak does not count.")
    if usage.largest_mb < 2 * usage.own_mb:
        raise RuntimeError("No worker was seen among the check's descendants.")
    return usage


def _usage(command: list[str], cache: Path | None = None) -> Usage:
    peaks_kb: dict[int, int] = {}
    with (
        tempfile.TemporaryDirectory() as empty,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        environment = {**os.environ, "QDQLINT_CACHE_DIR": str(cache or empty)}
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
        # `wait4` misses a descendant that nobody waited for, and polling misses the last moment.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            _note_peaks(process.pid, peaks_kb)
            time.sleep(_POLL_S)
        _, status, resources = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        return Usage(
            peaks_kb[process.pid] / 1024,
            max(resources.ru_maxrss, *peaks_kb.values()) / 1024,
            resources.ru_utime + resources.ru_stime,
            process.returncode,
            stdout.read(),
            stderr.read(),
        )


def _note_peaks(pid: int, peaks_kb: dict[int, int]) -> None:
    folder = Path("/proc", str(pid))
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
        for line in (folder / "status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                peaks_kb[pid] = int(line.split()[1])
        for children in folder.glob("task/*/children"):
            for child in children.read_text().split():
                _note_peaks(int(child), peaks_kb)


if __name__ == "__main__":
    print(*(row.markdown() for row in rows()), sep="\n")
