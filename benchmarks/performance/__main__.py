"""Prints the table of docs/performance.md. Needs Linux, and a machine that does nothing else."""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys

_ON_ONE_THREAD = ("debugger", "n_shadows", "scaling")
_PARTS = (
    "debugger",
    "n_shadows",
    "example",
    "save_resnet50",
    "editor",
    "scaling",
    "language_model",
    "fix_resnet",
    "fix_smollm2",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(_PARTS)}; all by default")
    parser.add_argument("--rows-of", choices=_PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rows_of:
        for row in importlib.import_module(f"{__package__}.{options.rows_of}").rows():
            print(row.markdown())
        return
    if unknown := [part for part in options.parts if part not in _PARTS]:
        parser.error(f"unknown part {unknown[0]}")
    print("| what | measured | result | target |\n|---|---|---|---|", flush=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package comes compiled.
    for part in options.parts or _PARTS:
        threads = {"OMP_NUM_THREADS": "1"} if part in _ON_ONE_THREAD else {}
        command = [sys.executable, "-m", __package__, "--rows-of", part]
        subprocess.run(command, env=os.environ | threads, check=True)


if __name__ == "__main__":
    main()
