"""Decides when freed memory goes back to the system.

glibc seldom reuses a freed tensor's block while a small one lives on beside it. So a loop over the layers
that keeps a few figures of each grows by all their temporaries, which is several times the model.
"""

from __future__ import annotations

import ctypes
import sys
import time
from dataclasses import dataclass
from typing import Any

from qdqlint.worker import capture
from qdqlint.worker.procfs import anonymous_bytes

_LEAST_SLACK_BYTES = 32 << 20
_SLACK_SHARE = 0.03
_PAUSE_S = 0.01

_LARGEST_REUSED_BYTES = 31 << 20

_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_trim = getattr(_libc, "malloc_trim", None)


@dataclass
class _Usage:
    needed_bytes: int = 0
    """The most that was ever in use."""
    checked_at: float = 0.0


def reuse_temporaries() -> None:
    """glibc keeps twice the largest block that was ever freed, up to 64 MB, and returns the rest at once.

    Below that, a layer that dequantizes its weight gets fresh pages for each of its temporaries.
    """
    if _trim:
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
        _libc.free(ctypes.c_void_p(allocate(_LARGEST_REUSED_BYTES)))


def return_freed_memory() -> None:
    """Cheap enough for every layer. It acts only above the peak so far, since fresh pages cost time."""
    usage = capture.state().part(_Usage)
    if not _trim or time.monotonic() < usage.checked_at + _PAUSE_S:
        return
    now = anonymous_bytes()
    if now > usage.needed_bytes + max(_LEAST_SLACK_BYTES, _SLACK_SHARE * usage.needed_bytes):
        _trim(0)
        usage.needed_bytes = max(usage.needed_bytes, anonymous_bytes())
    usage.checked_at = time.monotonic()
