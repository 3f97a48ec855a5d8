"""How the other ranks learn of a rank's death: the process that forked it tells them."""

from __future__ import annotations

import json
import tempfile

from qdqlint.report import Failure
from qdqlint.report.messages import Aborted
from qdqlint.report.plain import from_plain, to_plain
from qdqlint.worker.capture import descriptors
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.ranks.store import RankIdentity, RankStore


class RankDeathNotifier:
    """Made before the fork, so that both sides hold its nameless file."""

    def __init__(self, identity: RankIdentity) -> None:
        self.identity, self.leads = identity, identity.leads
        self._news = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        descriptors.reserve_file(self._news)

    @property
    def was_expected(self) -> bool:
        return self._news.tell() > 0

    def expect_end(self, news: Failure | None = None) -> None:
        """The rank ends on purpose. `news` is for the other ranks."""
        self._news.write(json.dumps(to_plain(news)).encode() + b"\n")

    def notify(self, death: Failure, session: Channel) -> None:
        self._news.seek(0)
        if written := self._news.readline():
            news = json.loads(written) and from_plain(Failure, json.loads(written))
        else:
            session.send(Aborted(news := self.identity.named(death)))
        if news:
            RankStore(self.identity).abort(news)
