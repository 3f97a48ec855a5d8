"""Marks the file operations that are qdqlint's own, which are neither recorded nor redirected."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    is_own = False


_thread = _Thread()


def are_file_hooks_off() -> bool:
    return _thread.is_own


@contextlib.contextmanager
def file_hooks_off() -> Iterator[None]:
    before, _thread.is_own = _thread.is_own, True
    try:
        yield
    finally:
        _thread.is_own = before
