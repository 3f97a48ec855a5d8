"""torch's thread pools do not survive a fork, and a library may have started them on import."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from qdqlint.worker.capture.patching import when_imported, wrap

_OMP_PAUSE_SOFT = 1
_is_sized = False


@cache
def watch() -> None:
    when_imported("torch", lambda torch: wrap(torch, "set_num_threads", _sizing))


def _sizing(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _is_sized
    _is_sized = True
    return real(*args, **kwargs)


def before_fork() -> None:
    """Else the fork's first parallel op would wait for ever for OpenMP's threads."""
    if "torch" in sys.modules and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


def after_fork() -> None:
    """The first thread to ask makes the pool anew. Autograd's ask all at once, and the losers abort."""
    if _is_sized:
        torch = sys.modules["torch"]
        torch.set_num_threads(torch.get_num_threads())
