"""What a flow saw of the repairs that a model could have, and of those that it has had."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain

from torch import nn

from qdqlint.report import Location
from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.capture.variables import Variables
from qdqlint.worker.compare.tensors import Batch, is_dense

Row = frozenset[bytes]
"""One row of a batch, as the hash of that row in each of its tensors."""


@dataclass(frozen=True)
class Repairable:
    """Only a conversion that a repair function can serve has one."""

    keys: Collection[str]
    """The repairs that its flow has."""
    biases: Collection[str]
    """The names of the float model's."""
    prepared_at: Location | None = None
    variables: Variables | None = None
    """In a flow that does not calibrate, those of the code that quantized the model."""
    obstacle: Callable[[], str | None] = field(default=lambda: None)
    """Finds out why this very model cannot be repaired."""


@dataclass(frozen=True)
class AppliedRepairs:
    """The script's calls that repaired a model. It is the run's fact about that model."""

    keys: frozenset[str] = frozenset()
    location: Location | None = None
    time_s: float = 0.0
    fitted: frozenset[Row] = frozenset()
    idle: frozenset[str] = frozenset()
    """The keys of those that changed nothing."""

    def then(self, later: AppliedRepairs) -> AppliedRepairs:
        keys, time_s = self.keys | later.keys, self.time_s + later.time_s
        idle = keys - (self.keys - self.idle) - (later.keys - later.idle)
        return AppliedRepairs(keys, later.location, time_s, self.fitted | later.fitted, idle)

    def fitted_rows(self, batch: Batch) -> list[bool]:
        """By content, since the script may batch the same inputs in another way, or add a mask."""
        return [
            row in self.fitted or any(frozenset([each]) in self.fitted for each in row)
            for row in rows_of(batch)
        ]


def rows_of(batch: Batch) -> list[Row]:
    tensors, count = batch.tensors, batch.samples
    by_row = [x for x in tensors if is_dense(x) and x.dim() > 1 and len(x) == count]
    if not by_row:
        return [
            frozenset(content_key(Batch((each.detach(),))) for each in tensors)
            or frozenset([content_key(batch)])
        ]
    return [frozenset(content_key(Batch((each.detach()[row],))) for each in by_row) for row in range(count)]


def repairs_in(model: nn.Module) -> AppliedRepairs | None:
    """Its own, and those of its parts."""
    found = [fact for each in model.modules() if (fact := state().fact(each, AppliedRepairs))]
    return reduce(AppliedRepairs.then, found) if found else None


def biases_of(model: nn.Module) -> list[str]:
    return [
        name for name, _ in chain(model.named_parameters(), model.named_buffers()) if name.endswith("bias")
    ]
