"""How the other ranks learn of a rank's death: the process that forked it tells them."""

from __future__ import annotations

import json
import tempfile

from qdqlint.report import Failure
from qdqlint.report.crashes import describe_death
from qdqlint.report.messages import Aborted
from qdqlint.report.serialization import from_plain, to_plain
from qdqlint.worker.capture import descriptors
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.crash_recorder import CrashRecorder
from qdqlint.worker.ranks.store import RankIdentity, RankStore


class RankDeathNotifier:
    """Tells the other ranks how this one ended. Made before the fork, so that both sides hold its file."""

    def __init__(self) -> None:
        self.identity = RankIdentity()
        self._notice = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        descriptors.reserve_file(self._notice)

    def expect_end(self, for_others: Failure | None = None) -> None:
        """The rank ends on purpose. `for_others` is a failure to pass on to the other ranks."""
        self._notice.write(json.dumps(to_plain(for_others)).encode() + b"\n")

    def notify(self, code: int, recorder: CrashRecorder, session: Channel) -> None:
        self._notice.seek(0)
        if written := self._notice.readline():
            for_others = json.loads(written) and from_plain(Failure, json.loads(written))
        else:
            death = recorder.explain(code) or Failure("crashed", describe_death(code))
            session.send(Aborted(for_others := self.identity.with_rank(death)))
        if for_others:
            RankStore(self.identity).abort(for_others)
