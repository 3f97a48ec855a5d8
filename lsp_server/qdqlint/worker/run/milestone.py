"""How far a run has come, against the point at which it is to stop."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from qdqlint.report.messages import Milestone
from qdqlint.worker.protection.file_access import FileAccess
from qdqlint.worker.run.fault_guard import FaultGuard


@dataclass
class MilestoneTracker:
    """Counts what the script has given us. `goal` is an earlier run's count, if this run is to stop there."""

    goal: Milestone | None
    guard: FaultGuard
    files: FileAccess
    current: Milestone = field(default_factory=Milestone)
    started_at: float = field(default_factory=time.monotonic)

    def advance(self, conversions: int = 0, inputs: int = 0, lowerings: int = 0) -> None:
        self.current = Milestone(
            self.current.conversions + conversions,
            self.current.inputs + inputs,
            elapsed_s=time.monotonic() - self.started_at - self.guard.time_s,
            lowerings=self.current.lowerings + lowerings,
            programs=self.files.programs,
        )

    @property
    def is_reached(self) -> bool:
        goal, now = self.goal, self.current
        if goal is None or now.inputs < goal.inputs:
            return False
        return now.conversions >= goal.conversions and now.lowerings >= goal.lowerings
