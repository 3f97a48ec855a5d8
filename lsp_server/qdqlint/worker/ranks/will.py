"""How the other ranks learn of a rank's death: the process that forked it tells them."""

from __future__ import annotations

import json
import os
import tempfile

from qdqlint.report import Failure
from qdqlint.report.crashes import explain_exit
from qdqlint.report.messages import Aborted
from qdqlint.report.plain import from_plain, to_plain
from qdqlint.worker.channel import Channel
from qdqlint.worker.ranks.board import Board, Seat


class Will:
    """Made before the fork, so that both sides hold its nameless files."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.crash_dump = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._last_words = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def sign(self, news: Failure | None = None) -> None:
        """The rank ends on purpose. `news` is for the other ranks."""
        self._last_words.write(json.dumps(to_plain(news)).encode() + b"\n")

    def execute(self, code: int, project: str, session: Channel) -> None:
        self._last_words.seek(0)
        if signed := self._last_words.readline():
            news = json.loads(signed) and from_plain(Failure, json.loads(signed))
        else:
            self.crash_dump.seek(0)
            os.write(2, dump := self.crash_dump.read())
            failure = explain_exit(
                code, dump.decode(errors="replace"), os.path.realpath(project), started=True
            )
            session.send(Aborted(news := self.seat.named(failure)))
        if news:
            Board(self.seat).abort(news)
