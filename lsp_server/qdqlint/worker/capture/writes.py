"""What a run writes and which programs it starts, and what of that a run of our own may do again."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

from qdqlint.report.messages import Milestone

_MOST_SAVED = 10_000


class Writes:
    def __init__(self, project: str, goal: Milestone | None, refuse: Callable[[str], None]) -> None:
        """`goal` is where a run that we started ends. `refuse` has to keep the deed from happening."""
        self.project = os.path.join(os.path.realpath(project), "")
        self._goal = goal
        self._kept = frozenset(goal.saved_later if goal else ())
        self.refuse = refuse
        self._count = 0
        self._last_replaced: dict[str, int] = {}
        self._first_in_project: str | None = None
        self._programs: list[str] = []

    def forbids(self, path: str) -> bool:
        """An edit can move the milestone, and our run must not write what the user's had not by then."""
        goal, real = self._goal, os.path.realpath(path)
        if not goal:
            return False
        if goal.written is None and real.startswith(self.project):
            return True
        if os.path.isdir(real):
            return any(each.startswith(os.path.join(real, "")) for each in self._kept)
        return real in self._kept

    def note(self, path: str, replaces: bool) -> None:
        real = os.path.realpath(path)
        self._count += 1
        if replaces:
            self._last_replaced[real] = self._count
        if real.startswith(self.project):
            self._first_in_project = self._first_in_project or path

    def start(self, program: str) -> None:
        """There is no telling what another program writes."""
        if self._goal and len(self._programs) >= len(self._goal.programs):
            self.refuse(f"through `{program}`")
        self._programs.append(program)

    def so_far(self, milestone: Milestone) -> Milestone:
        return dataclasses.replace(
            milestone, written=self._first_in_project, programs=tuple(self._programs), writes=self._count
        )

    def with_those_since(self, milestone: Milestone) -> Milestone:
        later = [path for path, count in list(self._last_replaced.items()) if count > milestone.writes]
        return dataclasses.replace(
            milestone, saved_later=tuple(filter(_is_worth_keeping, later))[:_MOST_SAVED]
        )


def _is_worth_keeping(path: str) -> bool:
    """Libraries rewrite their locks and caches at any time."""
    is_bookkeeping = path.endswith(".lock") or ".cache" in path.split(os.sep) or "torchinductor_" in path
    return os.path.isfile(path) and not is_bookkeeping
