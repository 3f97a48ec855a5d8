"""Adds an estimate of the time that is left to the messages of progress."""

from __future__ import annotations

import re
import time
from collections.abc import Callable

Progress = Callable[[str, float | None], None]

_LEAST_S = 2.0
_TIME_LEFT = re.compile(r", about \d+ (s|min) left$")
_NEARLY_DONE = 0.95


def with_time_left(message: str, left_s: float) -> str:
    if left_s < _LEAST_S:
        return message
    return (
        f"{message}, about {left_s:.0f} s left"
        if left_s < 100
        else f"{message}, about {left_s / 60:.0f} min left"
    )


def without_time_left(message: str) -> str:
    return _TIME_LEFT.sub("", message)


class StageClock:
    """Estimates the rest of a stage from its pace so far. A stage is a run of equal messages."""

    def __init__(self, progress: Progress, now: Callable[[], float] = time.monotonic) -> None:
        self._progress = progress
        self._now = now
        self._message = ""
        self._start = 0.0, 0.0

    def report(self, message: str, fraction: float | None) -> None:
        started_at, first = self._start
        if message != self._message or fraction is None or fraction <= first:
            self._message, self._start = message, (self._now(), fraction or 0.0)
        else:
            message = with_time_left(
                message, (self._now() - started_at) * (1 - fraction) / (fraction - first)
            )
        self._progress(message, fraction)


class Countdown:
    """Follows work that should take `expected_s`, under one message whatever its stages are."""

    def __init__(
        self, progress: Progress, message: str, expected_s: float, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._progress = progress
        self._message = message
        self._expected_s = expected_s
        self._now = now
        self._started_at = now()
        self.report()

    @property
    def elapsed_s(self) -> float:
        return self._now() - self._started_at

    def report(self, *_: object) -> None:
        fraction = min(_NEARLY_DONE, self.elapsed_s / self._expected_s) if self._expected_s else None
        self._progress(with_time_left(self._message, self._expected_s - self.elapsed_s), fraction)
