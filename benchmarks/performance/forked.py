"""Measures a piece of work in a fork, so that every contestant starts from the same process."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_REPEATS = 3


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    added_mb: float
    """The peak of resident memory, over what the process held before."""


def cost_of(work: Callable[[], object], repeats: int = _REPEATS) -> Cost:
    """The median of some runs."""
    costs = [_in_a_fork(work) for _ in range(repeats)]
    return Cost(
        statistics.median(each.cpu_s for each in costs), statistics.median(each.added_mb for each in costs)
    )


def _in_a_fork(work: Callable[[], object]) -> Cost:
    gc.collect()
    gc.freeze()
    ctypes.CDLL(None).malloc_trim(0)  # Or the work would fill, unseen, what the set-up has freed.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(_measured(work)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


def _measured(work: Callable[[], object]) -> Cost:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before_mb, started = _status_mb("VmRSS"), time.process_time()
    work()
    return Cost(time.process_time() - started, _status_mb("VmHWM") - before_mb)


def _status_mb(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
