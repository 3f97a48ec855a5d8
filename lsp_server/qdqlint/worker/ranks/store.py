"""What the ranks tell each other through torchrun's store, which outlives any of them and blocks nobody."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, TypeVar

from qdqlint.report import Failure, Location
from qdqlint.report.serialization import from_plain, to_plain

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

T = TypeVar("T")
Phase = Literal["running", "stopping", "done", "left"]


class RankIdentity:
    """This process's place among the ranks, read early since the script may change the variables."""

    def __init__(self) -> None:
        env = os.environ
        self.rank, self.size = int(env["RANK"]), int(env["WORLD_SIZE"])
        self.leads = self.rank % int(env["LOCAL_WORLD_SIZE"]) == 0
        """Whether it is the first on its machine."""
        self.host, self.port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        self.hosts_store = self.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self.attempt = env.get("TORCHELASTIC_RESTART_COUNT", "0")

    def with_rank(self, failure: Failure) -> Failure:
        return dataclasses.replace(failure, message=f"Rank {self.rank}: {failure.message}")


@dataclass(frozen=True, slots=True)
class RankStatus:
    """How far a rank's run has come, and once it is done, what it has to merge."""

    phase: Phase = "running"
    conversions: tuple[str, ...] = ()
    has_lowerings: bool = False
    failure: Failure | None = None
    failed_at: float = 0.0


@dataclass(frozen=True, slots=True)
class CollectiveCounts:
    """How far a rank has come through the script's own collectives."""

    counts: dict[str, int] = field(default_factory=dict)
    """The collectives that it has begun in each group."""
    waits_at: Location | None = None
    """The user's line, while the rank is inside `torch.distributed`."""

    def is_ahead_of(self, other: CollectiveCounts) -> bool:
        return any(count > other.counts.get(group, count) for group, count in self.counts.items())


class RankStore:
    """A connection to torchrun's store. Each thread needs its own."""

    def __init__(self, identity: RankIdentity) -> None:
        from torch._C._distributed_c10d import PrefixStore, TCPStore

        self._identity = identity
        shared = TCPStore(
            identity.host,
            identity.port,
            is_master=identity.hosts_store,
            timeout=timedelta(minutes=5),
            wait_for_workers=False,
            multi_tenant=True,
        )
        self.store: Store = PrefixStore(f"qdqlint/{identity.attempt}", shared)
        self._complete: set[type] = set()

    def post(self, notice: RankStatus | CollectiveCounts) -> None:
        self.store.set(f"{type(notice).__name__}/{self._identity.rank}", json.dumps(to_plain(notice)))

    def read(self, kind: type[T]) -> list[T]:
        """Each rank's latest notice of this kind."""
        keys = [f"{kind.__name__}/{rank}" for rank in range(self._identity.size)]
        if kind not in self._complete:  # Reading a missing key would wait for it.
            for key in keys:
                self.store.compare_set(key, "", "{}")
            self._complete.add(kind)
        return [from_plain(kind, json.loads(value)) for value in self.store.multi_get(keys)]

    def abort(self, failure: Failure) -> None:
        """Ends the run on every rank. The first reason stands."""
        self.store.compare_set("abort", "", json.dumps(to_plain(failure)))

    def abort_reason(self) -> Failure | None:
        is_set = self.store.check(["abort"])
        return from_plain(Failure, json.loads(self.store.get("abort"))) if is_set else None
