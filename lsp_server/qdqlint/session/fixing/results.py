"""What `qdqlint fix` has found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qdqlint.fixes.effects import reconfigured
from qdqlint.fixes.outcomes import Outcome
from qdqlint.fixes.search import Search
from qdqlint.source.edits import FileEdit


@dataclass(frozen=True)
class ModelResult:
    """One conversion without any edit, and with the edits for all of them, which may share a config."""

    search: Search
    before: Outcome
    after: Outcome
    searches: Sequence[Search]
    """All for this model, which may be quantized in several steps. `search` is for the last of those."""

    @property
    def is_met(self) -> bool:
        return self.search.outcomes.is_met(self.after)

    @property
    def changed_later(self) -> list[str]:
        """The layers that do not keep what their own plan gave them."""
        return reconfigured(self.search.best().conversion, self.after.conversion)

    @property
    def every_plan_failed(self) -> bool:
        """The search then says nothing on whether the goal can be met."""
        has_tried = any(not plan.is_empty for each in self.searches for plan in each.plans.tried)
        return has_tried and all(len(each.outcomes) == 1 for each in self.searches)


@dataclass(frozen=True)
class FixResult:
    """The edit that `fix` found, and the lines that tell the user of it."""

    reached: bool
    edits: list[FileEdit]
    """Those of the best result, whether or not it reaches the goal."""
    summary: list[str]
    models: list[ModelResult]
    effects: list[str]
    """The lines of `summary` that say what was measured."""

    @property
    def is_inconclusive(self) -> bool:
        """Whether nothing is delivered, and failed plans may be the reason."""
        lacking = (each for each in self.models if not (each.is_met and self.edits))
        return any(each.every_plan_failed for each in lacking)

    @property
    def why_no_edit(self) -> str:
        """Also for a best result that is not delivered, since it misses the goal."""
        if self.is_inconclusive:
            return "No plan could be both written and confirmed"
        if not self.reached:
            return "The target is out of reach"
        if any(each.search.goal.has_target for each in self.models):
            return "The target is met already"
        return "No better model of this size was found"
