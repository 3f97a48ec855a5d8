"""Progress where stderr is no terminal: a few lines, between those that the script writes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from qdqlint.session.workers.time_left import without_time_left

_PAUSE_S = 30.0


class ProgressLines:
    """A stage gets a line, another once its time left is known, and from then on one every half minute."""

    def __init__(self, write: Callable[[str], None], now: Callable[[], float] = time.monotonic) -> None:
        self._write = write
        self._now = now
        self._lock = threading.Lock()
        self._estimated_at: dict[str, float | None] = {}
        """By stage, for those that have had a line."""
        self._is_in_a_line = False
        self._held: list[str] = []

    def progress(self, message: str, fraction: float | None) -> None:
        stage = without_time_left(message)
        with self._lock:
            last = self._estimated_at.get(stage)
            is_estimate = message != stage and (last is None or self._now() >= last + _PAUSE_S)
            if stage in self._estimated_at and not is_estimate:
                return
            if not self._is_in_a_line:
                self._estimated_at[stage] = self._now() if is_estimate else None
                self._write(f"qdqlint: {message}\n")
            elif stage not in self._estimated_at:  # An estimate would be out of date by the line's end.
                self._estimated_at[stage] = None
                self._held.append(f"qdqlint: {stage}\n")

    def output(self, text: str) -> None:
        with self._lock:
            line, newline, rest = text.partition("\n")
            if newline and self._held:
                text, self._held = "".join([line, newline, *self._held, rest]), []
            if text:
                self._write(text)
                self._is_in_a_line = not text.endswith("\n")

    def close(self) -> None:
        if self._is_in_a_line:
            self.output("\n")
