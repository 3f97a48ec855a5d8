"""Calls of the functions that the user's settings name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from qdqlint.worker.capture.failures import UserCodeError


@contextlib.contextmanager
def running_setting(name: str) -> Iterator[None]:
    """An error in the block is that setting's, and no fault of ours."""
    try:
        yield
    except Exception as error:
        raise UserCodeError(f"The `{name}` setting failed: {type(error).__name__}: {error}") from error
