"""A stand-in for `Workers.run` that answers from the recordings, in this process or in a new one."""

import dataclasses
import os
import sys
from functools import cache
from pathlib import Path

from qdqlint.cli import main as command_line
from qdqlint.session.workers import RunCallbacks, Workers
from tests.recordings.recording import FOLDER, Recording

_ROOT = str(Path(__file__).parents[2])
PROGRAM = ("-c", f"import sys; sys.path[0] = {_ROOT!r}; import {__name__} as replay; replay.main()")
"""Python's arguments for a `qdqlint` that has the stand-in."""

_real_run = Workers.run
_read = cache(Recording.read)


class NotRecordedError(Exception):
    pass


def run(workers, request, python, env, callbacks, launcher=None):
    """Under `scripts/test --record`, a request that has no recording yet goes to the real worker."""
    recordings = map(_read, sorted(FOLDER.rglob("*.json")))
    recording = next((each for each in recordings if each.answers(request)), None)
    if not recording:
        if not os.environ.get("QDQLINT_TEST_RECORD"):
            raise NotRecordedError(f"Run `scripts/test --record`. No recording answers {request}.")
        recording = record(workers, request, python, env)
        recording.write()
    callbacks.output(recording.output_in(request.project))
    return recording.results_in(request.project)


def record(workers, request, python, env):
    """With a fixed seed, so that a script that sets none gives the same figures every time."""
    printed, seeded = [], dataclasses.replace(request, seed=0)
    results = _real_run(workers, seeded, python, env, RunCallbacks(output=printed.append))
    return Recording.of(request, results, "".join(printed))


def main():
    Workers.run = run
    sys.exit(command_line.main())
