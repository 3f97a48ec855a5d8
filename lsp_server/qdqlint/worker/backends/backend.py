"""What it takes to follow a program onto one kind of delegate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from qdqlint.report.lowering import Estimate
from qdqlint.worker.backends.program import Leaves
from qdqlint.worker.backends.sites import Sites


@dataclass(frozen=True)
class Contents:
    """What the backend's own tools say about one partition."""

    tosa_operators: list[str] = field(default_factory=list)
    tosa_dtypes: list[str] = field(default_factory=list)
    estimate: Estimate | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    """Artifacts, by the end of their names."""
    notes: list[str] = field(default_factory=list)


class Backend(Protocol):
    """A partition is a `LoweredBackendModule`."""

    @property
    def name(self) -> str: ...

    @property
    def runs_on(self) -> str:
        """What `load` runs a partition on."""

    def target(self, compile_specs: Mapping[str, bytes]) -> str: ...

    def missing_compiler(self) -> str | None:
        """Names the tool, if one that the lowering needs is not here."""

    def cannot_run_serialized(self, target: str) -> str | None:
        """Why the ExecuTorch runtime of a PC is of no use for its `.pte`."""

    def load(self, partition: Any) -> Callable[[Leaves], Leaves]:
        """Called in a child process. Raises `UnavailableError`."""

    def inspect(self, partition: Any, sites: Sites, estimates: bool, files: bool) -> Contents: ...


def specs_of(holder: Any) -> dict[str, bytes]:
    """Of a partition, or of a partitioner's `DelegationSpec`."""
    return {spec.key: bytes(spec.value) for spec in holder.compile_specs}
