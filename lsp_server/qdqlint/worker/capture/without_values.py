"""Models that are quantized while a weight is on the meta device, as before a checkpoint is loaded."""

from __future__ import annotations

from qdqlint.report import Failure, Location
from qdqlint.worker.capture.run_state import state


class _Failures(list[Failure]):
    """One for each such call. They are reported only by a run that has no results."""


def note_without_values(weight: str, location: Location | None) -> None:
    message = (
        f"`{weight}` is on the meta device, so the model cannot be compared. A weight is there while it is "
        "offloaded to disk or still to be loaded. Have all float weights in memory when you quantize."
    )
    state().part(_Failures).append(Failure("no quantization", message, location))


def failure_without_values() -> Failure | None:
    return next(iter(state().part(_Failures)), None)
