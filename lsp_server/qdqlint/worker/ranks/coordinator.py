"""Keeps one rank in step with the others."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn, TypeVar

from qdqlint.report import Failure
from qdqlint.report.messages import Aborted
from qdqlint.worker.capture.patching import when_imported
from qdqlint.worker.process import host
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.ranks import collectives
from qdqlint.worker.ranks.death_notifier import RankDeathNotifier
from qdqlint.worker.ranks.store import CollectiveCounts, Phase, RankStatus, RankStore

if TYPE_CHECKING:
    from qdqlint.worker.ranks.gloo import GlooGroup

T = TypeVar("T")
_POLL_S = 0.02
_SKEW_S = 1.0
"""How far apart the ranks' clocks may have started."""
_GRACE_S = 5.0
"""How long a rank that failed waits for the others to end, and one that ended lets another wait for it."""
_CAUSE_S = 60.0
"""How long a rank that lost a peer waits to hear what became of it."""
_LOST_PEER = re.compile(r"(closed|reset) by (remote )?peer|Broken pipe|remote process exited", re.IGNORECASE)


class RankCoordinator:
    """Makes the ranks stop together, fail together, and merge their results.

    While the script runs it only posts notices in torchrun's store, so that it never disturbs the script's
    own collectives.
    """

    def __init__(self, notifier: RankDeathNotifier, channel: Channel) -> None:
        self.identity = notifier.identity
        self._notifier = notifier
        self._channel = channel
        self._groups: dict[tuple[int, ...], GlooGroup] = {}
        self._failure_to_post: Failure | None = None
        self._is_idle = False
        self._over = threading.Event()
        self._monitor = threading.Thread(target=self._watch_other_ranks, name="qdqlint ranks", daemon=True)

    def start(self) -> None:
        """Not before the script has imported torch, for which it may set up the environment."""
        when_imported("torch", lambda torch: self._monitor.start())

    @cached_property
    def _store(self) -> RankStore:
        return RankStore(self.identity)

    def _watch_other_ranks(self) -> None:
        """The main thread may be stuck in a collective that a failed rank will never join."""
        try:
            store, posted = RankStore(self.identity), CollectiveCounts()
            while not self._over.wait(_POLL_S):
                if (counts := collectives.current_counts()) != posted:
                    store.post(posted := counts)
                if self._failure_to_post:
                    store.abort(self._failure_to_post)
                if failure := store.abort_reason():
                    self._end(failure)
        except Exception as error:
            if not self._over.is_set():
                failure = Failure("environment", f"Lost touch with the other ranks: {error}")
                self._end(self.identity.with_rank(failure))

    def _end(self, failure: Failure, for_others: Failure | None = None) -> NoReturn:
        self._channel.send(Aborted(failure))
        self._notifier.expect_end(for_others)
        host.end_process_group()

    def abort_at_limit(self, failure: Failure) -> NoReturn:
        """All ranks run out of time at once, and one that only waits is not the one to name."""
        failure = self.identity.with_rank(failure)
        if self._monitor.is_alive():
            if failure.kind == "timed out" and (self._is_idle or collectives.current_counts().waits_at):
                time.sleep(_SKEW_S)
            self._failure_to_post = failure
            time.sleep(_SKEW_S)  # The monitor passes it on, and ends this process.
        self._end(failure, for_others=None if failure.kind == "timed out" else failure)

    def fail_together(self, failure: Failure) -> NoReturn:
        """For a failure in the middle of a merge, which leaves the others waiting."""
        time.sleep(_CAUSE_S if _is_lost_peer(failure) else _SKEW_S)  # Those that fail alike are publishing.
        self._abort(self.identity.with_rank(failure))

    def _abort(self, failure: Failure) -> NoReturn:
        self._store.abort(failure)
        self._end(self._store.abort_reason() or failure)

    def stop_together(self, stop: Callable[[], None]) -> None:
        """This rank has come far enough, and calls `stop` once all have.

        Until then it goes on only as far as it must, through the collectives that another one has begun.
        """
        self._store.post(RankStatus("stopping"))
        while running := self._ranks_in("running"):
            own, by_rank = collectives.current_counts(), self._store.read(CollectiveCounts)
            if any(by_rank[rank].is_ahead_of(own) for rank in running):
                collectives.after_next_collective(lambda: self.stop_together(stop))
                return
            time.sleep(_POLL_S)
        stop()

    def wait_for_all(self, own: RankStatus) -> list[RankStatus]:
        """Waits until the script is over on every rank. Does not return if it never will be."""
        collectives.forget_next_collective()
        self._is_idle = True
        failure = own.failure and self.identity.with_rank(own.failure)
        self._store.post(dataclasses.replace(own, phase="done", failure=failure, failed_at=time.time()))
        began_at = unneeded_at = time.monotonic()
        while True:
            statuses = self._store.read(RankStatus)
            if all(each.phase in ("done", "left") for each in statuses):
                self._is_idle = False
                return statuses
            now, waiting = time.monotonic(), self._waiting_for_us()
            if failure:
                grace_s = _CAUSE_S if _is_lost_peer(failure) else _GRACE_S if waiting is None else 0.0
                if now - began_at >= grace_s:
                    self._abort(first_failure(statuses) or failure)
            if waiting is None:
                unneeded_at = now
            elif not failure and now - unneeded_at > _GRACE_S:
                message = f"Rank {waiting} waits in a collective, but rank {self.identity.rank} has ended."
                line = self._store.read(CollectiveCounts)[waiting].waits_at
                self._abort(first_failure(statuses) or Failure("crashed", message, line))
            time.sleep(_POLL_S)

    def _ranks_in(self, phase: Phase) -> list[int]:
        return [rank for rank, status in enumerate(self._store.read(RankStatus)) if status.phase == phase]

    def _waiting_for_us(self) -> int | None:
        own = collectives.current_counts()
        if not any(own.counts.values()):  # Its groups are destroyed, which the others notice by themselves.
            return None
        others = enumerate(self._store.read(CollectiveCounts))
        return next((rank for rank, other in others if other.waits_at and other.is_ahead_of(own)), None)

    def group(self, members: Sequence[int]) -> GlooGroup:
        from qdqlint.worker.ranks.gloo import GlooGroup

        if (key := tuple(members)) not in self._groups:
            self._groups[key] = GlooGroup(self._store.store, key, self.identity.rank)
        return self._groups[key]

    def gather(self, value: T) -> list[T]:
        return self.group(range(self.identity.size)).gather(value)

    def leave(self) -> None:
        """Together, since a connection that closes early fails the peer that still reads from it."""
        self._over.set()
        self._monitor.join()
        self._notifier.expect_end()
        self._store.post(RankStatus("left"))
        deadline = time.monotonic() + _GRACE_S
        with contextlib.suppress(RuntimeError):  # Where rank 0 hosts the store, it has seen everyone leave.
            while time.monotonic() < deadline and len(self._ranks_in("left")) < self.identity.size:
                time.sleep(_POLL_S)
        self._groups.clear()


def first_failure(statuses: Sequence[RankStatus]) -> Failure | None:
    """The earliest that is not merely the loss of a peer."""
    failed = [(each.failure, each.failed_at) for each in statuses if each.failure]
    return min(failed, key=lambda each: (_is_lost_peer(each[0]), each[1]))[0] if failed else None


def _is_lost_peer(failure: Failure) -> bool:
    return bool(_LOST_PEER.search(failure.message))
