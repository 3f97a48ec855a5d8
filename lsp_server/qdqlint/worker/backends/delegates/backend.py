"""What it takes to follow a program onto one kind of delegate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qdqlint.report.lowering import Estimate
from qdqlint.worker.backends import runtime
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.program import Leaves, Program


@dataclass
class PartitionDetails:
    """What the backend's own tools say about one partition."""

    tosa_operators: list[str] = field(default_factory=list)
    tosa_dtypes: list[str] = field(default_factory=list)
    estimate: Estimate | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    """Artifacts, by the end of their names."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Backend:
    """A backend that is built into the ExecuTorch runtime, as XNNPACK is. Others override what differs.

    A partition is a `LoweredBackendModule`. `load` and `inspect` raise `UnavailableError` for a missing tool.
    """

    name: str
    runs_on = runtime.NAME
    """What `load` runs a partition on, as messages name it."""

    def install(self) -> None:
        """Wraps what the backend has to see while the script lowers. It must not import ExecuTorch."""

    def before_relowering(self) -> None:
        """Keeps a lowering of ours from having side effects. Called in a child process."""

    def target(self, compile_specs: Mapping[str, bytes]) -> str:
        """Such as `ethos-u55-128`. Empty where the backend has only one."""
        return ""

    def missing_compiler(self) -> str | None:
        """Names the tool, if one that the lowering needs is not installed."""
        return None

    def cannot_run_serialized(self, target: str) -> str | None:
        """Why the ExecuTorch runtime of a PC cannot run its `.pte`, if it cannot."""
        return None

    def load(self, partition: Any) -> Callable[[Leaves], Leaves]:
        """A function that runs the partition. Called in a child process."""
        inputs = Program.of_export(partition.original_module).inputs
        pte = partition.buffer(extract_delegate_segments=True)
        return runtime.load(pte, "forward", inputs, [partition.backend_id], {})

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        """The flags say whether estimates and artifacts are wanted, since both take time."""
        return PartitionDetails()


def specs_of(holder: Any) -> dict[str, bytes]:
    """The compile specs of a partition, or of a partitioner's `DelegationSpec`."""
    return {spec.key: bytes(spec.value) for spec in holder.compile_specs}
