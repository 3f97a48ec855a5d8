"""Keeps OpenMP's idle threads from holding on to cores that other work needs."""

from __future__ import annotations

import os
import time

from qdqlint.worker.procfs import number_in

_BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}
"""For GNU's runtime, and for LLVM's and Intel's. It still bridges the gap between two ops in a row."""
_LOOKS = 4


def shorten_spinning() -> None:
    """Before torch is imported. The thread count stays as it is, and so does every result.

    By default a thread spins for milliseconds at each op, while the one that it waits for has no core.
    On an idle machine that is the faster way, so it is left alone there.
    """
    if os.environ.keys().isdisjoint({"OMP_WAIT_POLICY", *_BRIEF_SPIN}) and _has_company():
        for name, value in _BRIEF_SPIN.items():
            os.putenv(name, value)  # Not in `os.environ`, which the script should find as the user left it.


def _has_company() -> bool:
    """Whether another thread is ready to run at every look. Where the system does not tell, it may be."""
    for _ in range(_LOOKS):
        if number_in("/proc/loadavg", rb"(\d+)/") == 1:
            return False
        time.sleep(0.005)
    return True
