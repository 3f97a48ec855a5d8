"""Models that the script loaded already quantized, so that there is nothing to compare them with."""

from __future__ import annotations

from qdqlint.report import Conversion, Location
from qdqlint.report.history import History
from qdqlint.worker.capture.run_state import state

_NO_FLOAT_MODEL = (
    "The checkpoint is already quantized, so there is no float model to compare it with. "
    "Load that too, and call `qdqlint.compare(float_model, model, inputs)`."
)


class LoadedModels(dict[Location | None, Conversion]):
    """By the line that loads them. They are reported only by a run that has no other conversion."""


def note_loaded(flow: str, model: object, location: Location | None) -> None:
    history, notes = History(is_loaded=True), (_NO_FLOAT_MODEL,)
    conversion = Conversion(flow, location, model=type(model).__name__, history=history, notes=notes)
    state().part(LoadedModels)[location] = conversion
