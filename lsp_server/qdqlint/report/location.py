"""A place in the user's source."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A line of a file, in the text that ran, and if known the one call on it that is meant."""

    path: str
    line: int
    """Counts from 1."""
    call_end: tuple[int, int] | None = None
    """Line and UTF-8 column at which the call ends. Chained calls share their start, but never their end."""
