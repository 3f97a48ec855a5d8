"""A model's steps as a table of text. It leads up to the stages of a lowering, and exists in every flow."""

from __future__ import annotations

from pathlib import PurePath

from qdqlint.report import Conversion
from qdqlint.report.history import Step
from qdqlint.rules.lowering_tables import Table
from qdqlint.rules.wording import decibels

_NONE = "–"
_OUTCOMES = {
    "kept": "matches",
    "changed": "changed",
    "learned": "changed on purpose",
    "unchecked": "not checked",
}


def history_table(conversion: Conversion) -> Table | None:
    history = conversion.history
    if not history.steps:
        return None
    rows = [("your float model", _NONE, _NONE, _NONE, _NONE)]
    for index, step in enumerate(history.steps):
        layer = history.change.layer if history.change and history.change.step == index else None
        outcome = f"changed at {layer}" if layer else _OUTCOMES[step.outcome]
        rows.append((step.call or "the script", _line(step), outcome, decibels(step.sqnr_db), _NONE))
    rows.append(("as last used", _NONE, _NONE, _NONE, decibels(conversion.output.sqnr_db)))
    title = "Steps, with rounding off up to the conversion"
    return Table(title, ("stage", "line", "result", "to previous", "to float"), rows, 3)


def _line(step: Step) -> str:
    return f"{PurePath(step.location.path).name}:{step.location.line}" if step.location else _NONE
