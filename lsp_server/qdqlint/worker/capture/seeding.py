"""Gives a script that sets no seed the same random numbers in a trial as in the run before it."""

from __future__ import annotations

import random

from qdqlint.worker.capture.patching import when_imported


def seed_libraries(seed: int) -> None:
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda torch: torch.default_generator.manual_seed(seed))
