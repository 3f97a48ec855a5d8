"""Switches off the hooks that record and redirect file operations, for the ones that are qdqlint's own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    are_hooks_off = False


_thread = _Thread()
"""It belongs to a thread and not to a run, and holds nothing outside `file_hooks_off`."""


def are_file_hooks_off() -> bool:
    return _thread.are_hooks_off


@contextlib.contextmanager
def file_hooks_off() -> Iterator[None]:
    before, _thread.are_hooks_off = _thread.are_hooks_off, True
    try:
        yield
    finally:
        _thread.are_hooks_off = before
