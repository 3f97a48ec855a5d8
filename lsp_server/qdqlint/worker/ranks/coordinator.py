"""One rank's dealings with the others. While the script runs it only posts notices; it merges afterwards."""

from __future__ import annotations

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
from qdqlint.worker.ranks.store import Position, RankStatus, RankStore

if TYPE_CHECKING:
    from qdqlint.worker.ranks.gloo import DeferredRankGroup, Group

T = TypeVar("T")
_POLL_S = 0.02
_SKEW_S = 1.0
"""How far apart the ranks' clocks may have started."""
_STRAGGLER_S = 5.0
"""How long a rank that failed waits for the others to end, and one that ended lets another wait for it."""
_CAUSE_S = 60.0
"""How long a rank that lost a peer waits to hear what became of it."""
_LOST_PEER = re.compile(r"(closed|reset) by (remote )?peer|Broken pipe|remote process exited", re.IGNORECASE)


class RankCoordinator:
    def __init__(self, notifier: RankDeathNotifier, channel: Channel) -> None:
        self.identity = notifier.identity
        self._notifier = notifier
        self._channel = channel
        self._groups: dict[tuple[int, ...], Group] = {}
        self._news: Failure | None = None
        self._is_idle = False
        self._over = threading.Event()
        self._lookout = threading.Thread(target=self._look_out, name="qdqlint ranks", daemon=True)

    def start(self) -> None:
        """Not before the script has imported torch, for which it may set up the environment."""
        when_imported("torch", lambda torch: self._lookout.start())

    @cached_property
    def _store(self) -> RankStore:
        return RankStore(self.identity)

    def _look_out(self) -> None:
        """The main thread may be stuck in a collective that a failed rank will never join."""
        try:
            store, posted = RankStore(self.identity), Position()
            while not self._over.wait(_POLL_S):
                if (position := collectives.position()) != posted:
                    store.post(posted := position)
                if self._news:
                    store.abort(self._news)
                if failure := store.abort_reason():
                    self._end(failure)
        except Exception as error:
            if not self._over.is_set():
                self._end(
                    self.identity.named(Failure("environment", f"Lost touch with the other ranks: {error}"))
                )

    def _end(self, failure: Failure, news: Failure | None = None) -> NoReturn:
        self._channel.send(Aborted(failure))
        self._notifier.expect_end(news)
        host.end_process_group()

    def give_up(self, failure: Failure) -> NoReturn:
        """All ranks run out of time at once, and one that only waits is not the one to name."""
        named = self.identity.named(failure)
        if self._lookout.is_alive():
            if failure.kind == "timed out" and (self._is_idle or collectives.position().waits_at):
                time.sleep(_SKEW_S)
            self._news = named
            time.sleep(_SKEW_S)  # The lookout passes it on, and ends this process.
        self._end(named, news=None if failure.kind == "timed out" else named)

    def fail_together(self, failure: Failure) -> NoReturn:
        """For a failure in the middle of a merge, which leaves the others waiting."""
        time.sleep(_CAUSE_S if _is_an_echo(failure) else _SKEW_S)  # Those that fail alike are publishing.
        self._abort(self.identity.named(failure))

    def _abort(self, failure: Failure) -> NoReturn:
        self._store.abort(failure)
        self._end(self._store.abort_reason() or failure)

    def pause(self, stop: Callable[[], None]) -> None:
        """This rank has come far enough, and calls `stop` once all have.

        Until then it goes on only as far as it must, through the collectives that another one has begun.
        """
        self._store.post(RankStatus("arrived"))
        while running := [
            rank for rank, each in enumerate(self._store.statuses()) if each.phase == "running"
        ]:
            own, positions = collectives.position(), self._store.positions()
            if any(positions[rank].is_ahead_of(own) for rank in running):
                collectives.after_next_collective(lambda: self.pause(stop))
                return
            time.sleep(_POLL_S)
        stop()

    def wait_for_all(self, own: RankStatus) -> list[RankStatus]:
        """Waits until the script is over on every rank. Does not return if it never will be."""
        collectives.forget_next_collective()
        self._is_idle = True
        failure = own.failure and self.identity.named(own.failure)
        self._store.post(dataclasses.replace(own, phase="done", failure=failure, failed_at=time.time()))
        began_at = unneeded_at = time.monotonic()
        while True:
            statuses = self._store.statuses()
            if all(each.phase in ("done", "left") for each in statuses):
                self._is_idle = False
                return statuses
            now, waiting = time.monotonic(), self._waiting_for_us()
            if failure:
                patience_s = _CAUSE_S if _is_an_echo(failure) else _STRAGGLER_S if waiting is None else 0.0
                if now - began_at >= patience_s:
                    self._abort(first_failure(statuses) or failure)
            if waiting is None:
                unneeded_at = now
            elif not failure and now - unneeded_at > _STRAGGLER_S:
                message = f"Rank {waiting} waits in a collective, but rank {self.identity.rank} has ended."
                line = self._store.positions()[waiting].waits_at
                self._abort(first_failure(statuses) or Failure("crashed", message, line))
            time.sleep(_POLL_S)

    def _waiting_for_us(self) -> int | None:
        own = collectives.position()
        if not any(own.counts.values()):  # Its groups are destroyed, which the others notice by themselves.
            return None
        others = enumerate(self._store.positions())
        return next((rank for rank, other in others if other.waits_at and other.is_ahead_of(own)), None)

    def new_rank_group(self) -> DeferredRankGroup:
        from qdqlint.worker.ranks.gloo import DeferredRankGroup

        return DeferredRankGroup(self.identity.rank, self.identity.size)

    def group(self, members: Sequence[int]) -> Group:
        from qdqlint.worker.ranks.gloo import Group

        if (key := tuple(members)) not in self._groups:
            self._groups[key] = Group(self._store.store, key, self.identity.rank)
        return self._groups[key]

    def gather(self, value: T) -> list[T]:
        return self.group(range(self.identity.size)).gather(value)

    def leave(self) -> None:
        """Together, since a connection that closes early fails the peer that still reads from it."""
        self._over.set()
        self._lookout.join()
        self._notifier.expect_end()
        self._store.post(RankStatus("left"))
        deadline = time.monotonic() + _STRAGGLER_S
        try:
            while time.monotonic() < deadline and any(
                each.phase != "left" for each in self._store.statuses()
            ):
                time.sleep(_POLL_S)
        except RuntimeError:  # Where rank 0 hosts the store, it has seen everyone leave.
            pass
        self._groups.clear()


def first_failure(statuses: Sequence[RankStatus]) -> Failure | None:
    """The cause, rather than what the others made of it."""
    failed = [(_is_an_echo(each.failure), each.failed_at, each.failure) for each in statuses if each.failure]
    return min(failed, key=lambda entry: entry[:2])[2] if failed else None


def _is_an_echo(failure: Failure) -> bool:
    return bool(_LOST_PEER.search(failure.message))
