"""The `qdqlint fix` command line that goes with a `qdqlint check` or `report`."""

from __future__ import annotations

import argparse
import math
import shlex

from qdqlint.report import Conversion

_SHARED = ("profile", "python", "timeout", "batches", "weight-formats", "launcher", "torchrun")


class FixCommand:
    """Runs the script as the check with these options did."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._words = ["-m", options.module] if options.module else [options.script]
        given = [(name, getattr(options, name.replace("-", "_"))) for name in _SHARED]
        given += [("path-map", pair) for pair in options.path_map or ()]
        self._words += [f"--{name}={value}" for name, value in given if value is not None]
        self._words += ["--allow-writes"] * bool(options.allow_writes)
        self._script_words = [] if options.script_args is None else ["--", *options.script_args]

    def at_this_size(self) -> str:
        return self.with_goal()

    def up_to(self, most_bytes: int, conversion: Conversion) -> str:
        growth = most_bytes / max(conversion.weight_bytes, 1) - 1
        return self.with_goal("--max-size", f"+{math.ceil(100 * growth)}%")

    def with_goal(self, *goal: str) -> str:
        return shlex.join(["qdqlint", "fix", *self._words, *goal, *self._script_words])
