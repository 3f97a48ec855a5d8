"""What the script has done so far to one method of one program."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from qdqlint.report import Location
from qdqlint.report.lowering import StageName
from qdqlint.worker.backends.nodes import Lineage
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.flows.graphs.exports import Export

Reasons = dict[tuple[str, Lineage], str]
"""Why a partitioner rejected a node, by the node's name and lineage."""


@dataclass(frozen=True)
class Step:
    program: Program
    location: Location | None


@dataclass(frozen=True)
class Raised:
    stage: StageName
    """The one that the call should have made."""
    location: Location | None
    message: str
    node: Node | None
    """The one that the library was working on, if its frames tell."""


@dataclass(frozen=True, eq=False)
class Trail:
    method: str
    location: Location | None
    export: Export
    example: Leaves | None = None
    steps: dict[StageName, Step] = field(default_factory=dict)
    partitioners: tuple[Any, ...] = ()
    reasons: Reasons = field(default_factory=dict)
    config: Any = None
    """Given to `to_executorch`."""
    serialized: Any = None
    """The `ExecutorchProgramManager`."""
    raised: Raised | None = None

    @property
    def is_lowered(self) -> bool:
        return "lowered" in self.steps or "serialized" in self.steps

    def reaching(self, name: StageName, step: Step, **changes: Any) -> Trail:
        return dataclasses.replace(self, steps=self.steps | {name: step}, **changes)

    def program(self, name: StageName) -> Program | None:
        return self.steps[name].program if name in self.steps else None
