"""`inspect`: the steps of each model and the tables of each lowering, in the terminal."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from qdqlint.printable import printable
from qdqlint.report import Report
from qdqlint.rules.history_table import history_table
from qdqlint.rules.lowering_tables import Table, headline, notes, tables

_UNBOUNDED = 10_000
"""In a pipe, a row stays on one line."""


def show(report: Report) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED
    for conversion in report.conversions:
        if steps := history_table(conversion):
            console.print(Text(f"{printable(conversion.name)}\n\n{steps.title}", "bold"))
            console.print(_grid(steps))
            console.print()
    for lowering in report.lowerings:
        figures = ", ".join(headline(lowering))
        console.print(
            Text.assemble((printable(lowering.name), "bold"), f": {printable(figures)}" * bool(figures))
        )
        for note in notes(lowering):
            console.print(Text(f"  note: {printable(note)}"))
        for table in tables(lowering):
            console.print(Text(f"\n{printable(table.title)}", "bold"))
            console.print(_grid(table))
        console.print()


def _grid(table: Table) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", collapse_padding=True)
    for index, heading in enumerate(table.header):
        is_text = index < table.text_columns
        grid.add_column(Text(printable(heading)), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid
