"""The steps that a model has been through before its conversion."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from torch import nn

from qdqlint.report import Location
from qdqlint.report.history import StepKind
from qdqlint.report.module_names import is_inside, joined
from qdqlint.worker import capture
from qdqlint.worker.history.versions import Version


@dataclass
class EventCounts:
    """Orders what happens to the run's models."""

    events: int = 0
    backward_passes: int = 0
    weight_updates: int = 0
    """The backward passes so far, and the loads of weights that this run did not save."""

    def next_time(self) -> int:
        self.events += 1
        return self.events


def event_counts() -> EventCounts:
    return capture.state().part(EventCounts)


@dataclass(frozen=True)
class StepCall:
    """The script's call of a library's step."""

    kind: StepKind
    name: str
    location: Location | None
    time: int
    for_training: bool = False
    """Whether it prepares for QAT, or switches to training mode."""


@dataclass(frozen=True)
class RecordedStep:
    """A step that should keep the function, with the model on both sides of it."""

    call: StepCall
    before: Version
    after: Version
    part: str = ""
    """The module that the step was given. Both versions are of the whole model."""


@dataclass(frozen=True)
class Lineage:
    """The run's fact about a model that a step has returned. A copy of the model inherits it."""

    steps: tuple[RecordedStep, ...] = ()
    covered: frozenset[int] = frozenset()
    """The times of the steps of its parts that are accounted for, here or in an earlier conversion."""
    obstacle: str | None = None
    """Why a version could not be kept."""

    @property
    def latest(self) -> Version | None:
        return self.steps[-1].after if self.steps else None

    def then(self, step: RecordedStep) -> Lineage:
        return Lineage((*self.steps, step), self.covered | {step.call.time}, self.obstacle)


def own_lineage(model: object) -> Lineage:
    return capture.state().fact(model, Lineage) or Lineage()


def lineage_of(model: nn.Module, now: Version) -> Lineage:
    """Its own steps, then those that its parts went through on their own, such as blocks that were fused."""
    lineages = {name: found for name, each in model.named_modules() if (found := own_lineage(each)).covered}
    own = own_lineage(model)

    def is_new(name: str, step: RecordedStep) -> bool:
        around = (each for parent, each in lineages.items() if parent != name and is_inside(name, parent))
        return not any(step.call.time in each.covered for each in around)

    parts = [(name, x) for name, each in lineages.items() for x in each.steps if name and is_new(name, x)]
    lifted: list[RecordedStep] = []
    for name, step in sorted(parts, key=lambda each: -each[1].call.time):
        whole = lifted[0].before if lifted else now
        before, after = whole.with_part(name, step.before), whole.with_part(name, step.after)
        lifted.insert(0, dataclasses.replace(step, before=before, after=after, part=joined(name, step.part)))
    covered = own.covered.union(*(each.covered for each in lineages.values()))
    return Lineage((*own.steps, *lifted), covered, own.obstacle)
