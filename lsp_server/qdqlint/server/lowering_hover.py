"""The hover on a call that takes a program a stage further."""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Lowering
from qdqlint.rules.lowering_tables import headline, notes, tables
from qdqlint.server.markdown import escaped, table
from qdqlint.session.diagnostics.view import DiagnosisView

_ROWS = 8
_EXECUTORCH_STAGES = ("edge", "lowered", "serialized")


def of_lowerings(view: DiagnosisView, path: str, line: int) -> Iterator[str]:
    for lowering in view.report.lowerings:
        places = [stage.location for stage in lowering.stages if stage.name in _EXECUTORCH_STAGES]
        if any(view.line_of(place, path) == line for place in (lowering.location, *places)):
            yield from _blocks(lowering)


def _blocks(lowering: Lowering) -> Iterator[str]:
    figures = escaped(", ".join(headline(lowering)))
    yield f"**{escaped(lowering.name)}**" + f": {figures}" * bool(figures)
    yield from map(escaped, notes(lowering))
    found = tables(lowering)
    for each in found:
        cut = f" ({_ROWS} of {len(each.rows)} rows)" * (len(each.rows) > _ROWS)
        yield f"**{escaped(each.title)}**{cut}"
        rows = ([escaped(cell) for cell in row] for row in each.rows[:_ROWS])
        yield table([escaped(heading) for heading in each.header], rows, each.text_columns)
    if any(len(each.rows) > _ROWS for each in found):
        yield "The report and `qdqlint inspect` have every row."
