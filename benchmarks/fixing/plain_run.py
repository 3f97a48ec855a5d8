"""Runs scripts with `--fresh` and without qdqlint, one after another, so that torch is imported once."""

from __future__ import annotations

import contextlib
import io
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.fixing.packed_size import packed_bytes
from benchmarks.fixing.script import Script
from benchmarks.fixing.stored import store

_FIGURES = re.compile(r"output SQNR (\S+) dB(?:, KL (\S+))?")


def run_fresh(script: Script) -> tuple[dict[str, Any], str]:
    """Gives the script's variables, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(script.write(Path(folder)))
        with (
            mock.patch.multiple(sys, argv=[path, "--fresh"], path=[folder, *sys.path]),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            variables = runpy.run_path(path, run_name="__main__")
    for name in script.files:
        sys.modules.pop(name.removesuffix(".py"), None)
    return variables, printed.getvalue()


def _measure(script: Script) -> dict[str, Any]:
    variables, printed = run_fresh(script)
    ((sqnr_db, kl),) = _FIGURES.findall(printed)
    size = packed_bytes(variables[script.variable])
    return {"sqnr_db": float(sqnr_db), "kl": float(kl) if kl else None, "packed_bytes": size}


if __name__ == "__main__":
    jobs = json.load(sys.stdin)
    for result_path, fields in jobs.items():
        store(Path(result_path), _measure(Script(**fields)))
    print(len(jobs))
