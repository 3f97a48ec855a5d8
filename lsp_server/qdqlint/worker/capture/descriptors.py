"""Keeps our files open in a script that closes every descriptor, as code that daemonizes does.

Else the run could not report, and its next write would land in whichever file the script opened next.
"""

from __future__ import annotations

import errno
import os
import weakref
from typing import IO

from qdqlint.worker.capture.run_state import state

RAISES_FOR_THE_SCRIPT = True


class _Reserved(set[int]):
    """The descriptors that the script may not close."""


def reserve(*descriptors: int) -> None:
    state().part(_Reserved).update(descriptors)


def reserve_file(file: IO[bytes]) -> None:
    """For as long as the object lives."""
    reserve(file.fileno())
    weakref.finalize(file, state().part(_Reserved).discard, file.fileno())


def keep_open(*descriptors: int) -> None:
    """Reserves these too, and from now on refuses to close any reserved one."""
    reserve(*descriptors)
    closer = _Closer()
    os.close, os.closerange = closer.close, closer.closerange


class _Closer:
    """Its bound methods stand in for built-ins: like those, they do not bind again as a class's attribute."""

    def __init__(self) -> None:
        self._close, self._closerange = os.close, os.closerange
        self._pid = os.getpid()

    def close(self, fd: int) -> None:
        if fd in state().part(_Reserved) and os.getpid() == self._pid:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        self._close(fd)

    def closerange(self, low: int, high: int, /) -> None:
        for kept in sorted(state().part(_Reserved)) if os.getpid() == self._pid else ():
            if low <= kept < high:
                self._closerange(low, kept)
                low = kept + 1
        self._closerange(low, high)
