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

RejectionReasons = dict[tuple[str, Lineage], str]
"""Why a partitioner rejected a node, by the node's name and lineage."""


@dataclass(frozen=True)
class FailedCall:
    """A call into ExecuTorch that raised."""

    stage: StageName
    """The one that the call should have made."""
    location: Location | None
    message: str
    node: Node | None
    """The one that the library was working on, if its frames tell."""


@dataclass(frozen=True, eq=False)
class LoweringRecord:
    """One method's stages, and what it takes to lower it again as the script did."""

    method: str
    location: Location | None
    export: Export
    example: Leaves | None = None
    stages: dict[StageName, Program] = field(default_factory=dict)
    partitioners: tuple[Any, ...] = ()
    reasons: RejectionReasons = field(default_factory=dict)
    config: Any = None
    """Given to `to_executorch`."""
    serialized: Any = None
    """The `ExecutorchProgramManager`."""
    failed_call: FailedCall | None = None
    trained: bool = False
    """Whether QAT has changed the weights since the `float` stage."""

    @property
    def is_lowered(self) -> bool:
        return "lowered" in self.stages or "serialized" in self.stages

    @property
    def partitions(self) -> list[Any]:
        """The `LoweredBackendModule` of each delegate call in the `lowered` stage."""
        return list(self.stages["lowered"].delegates.values()) if "lowered" in self.stages else []

    def reaching(self, name: StageName, manager: Any, location: Location | None = None) -> LoweringRecord:
        """With the program that one of ExecuTorch's managers holds as that stage."""
        stage = Program.of_export(manager.exported_program(self.method), location)
        return dataclasses.replace(self, stages=self.stages | {name: stage})
