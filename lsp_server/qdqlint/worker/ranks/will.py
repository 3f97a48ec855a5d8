"""How the other ranks learn of a rank's death: the process that forked it tells them."""

from __future__ import annotations

import json
import tempfile

from qdqlint.report import Failure
from qdqlint.report.messages import Aborted
from qdqlint.report.plain import from_plain, to_plain
from qdqlint.worker.capture import descriptors
from qdqlint.worker.channel import Channel
from qdqlint.worker.ranks.board import Board, Seat


class Will:
    """Made before the fork, so that both sides hold its nameless file."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self._last_words = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        descriptors.reserve_file(self._last_words)

    @property
    def is_signed(self) -> bool:
        return self._last_words.tell() > 0

    def sign(self, news: Failure | None = None) -> None:
        """The rank ends on purpose. `news` is for the other ranks."""
        self._last_words.write(json.dumps(to_plain(news)).encode() + b"\n")

    def execute(self, death: Failure, session: Channel) -> None:
        self._last_words.seek(0)
        if signed := self._last_words.readline():
            news = json.loads(signed) and from_plain(Failure, json.loads(signed))
        else:
            session.send(Aborted(news := self.seat.named(death)))
        if news:
            Board(self.seat).abort(news)
