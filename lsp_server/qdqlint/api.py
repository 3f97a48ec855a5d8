"""`qdqlint.compare`, for notebooks and for quantization that was made by hand."""

from __future__ import annotations

import html
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qdqlint import rules
from qdqlint.printable import printable
from qdqlint.report import Conversion, Layer, Report
from qdqlint.report.json_form import conversion_to_json
from qdqlint.rules.finding import Finding
from qdqlint.rules.summary import breakdown, by_impact, describe_inputs, figures_header, figures_of, headline
from qdqlint.settings import Settings

if TYPE_CHECKING:
    from torch import nn

RAISES_FOR_THE_SCRIPT = True
_MOST_ROWS = 25


def compare(
    float_model: nn.Module, quantized_model: nn.Module, inputs: Any, *, sqnr_threshold_db: float = 20.0
) -> Comparison:
    """Compares two models layer by layer, and changes neither.

    `inputs` is a list or any other iterable of batches, or a single batch. A batch is a tensor, a tuple of
    positional arguments, or a mapping of keyword arguments. In a script that qdqlint runs, the comparison
    also becomes part of the report.
    """
    from qdqlint.worker.run.compare_api import measure

    conversion = measure(float_model, quantized_model, inputs)
    return Comparison(conversion, tuple(rules.check(Report("", (conversion,)), Settings(sqnr_threshold_db))))


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. It prints as a table, and `comparison[name]` gives one layer."""

    run: Conversion
    findings: tuple[Finding, ...]
    """Worst first."""

    @property
    def output_sqnr_db(self) -> float | None:
        return self.run.output.sqnr_db

    @property
    def layers(self) -> tuple[Layer, ...]:
        """In the model's order."""
        return self.run.layers

    def __getitem__(self, name: str) -> Layer:
        return self.run.layers_by_name()[name]

    def to_dict(self) -> dict[str, Any]:
        """The form that a conversion has in `--format json`."""
        return conversion_to_json(self.run)

    def __repr__(self) -> str:
        columns = []
        for index, cells in enumerate(zip(figures_header([self.run]), *self._rows(), strict=True)):
            pad, width = str.ljust if index < 2 else str.rjust, max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
        rows = map("  ".join, zip(*columns, strict=True))
        return "\n".join([self._title(), "", *rows, "", *self._remarks()]).rstrip()

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            sides = ("left", "left", *["right"] * 4)
            parts = zip(sides, map(html.escape, cells), strict=True)
            inner = "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in parts)
            return f"<tr>{inner}</tr>"

        body = "".join(row("td", cells) for cells in self._rows())
        remarks = "".join(f"<li>{html.escape(remark)}</li>" for remark in self._remarks())
        table = f"<table><thead>{row('th', figures_header([self.run]))}</thead><tbody>{body}</tbody></table>"
        body = f"<p><b>{html.escape(self._title())}</b></p>{table}<ul>{remarks}</ul>"
        # Jupyter would typeset what stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def _title(self) -> str:
        figures = ", ".join(headline(self.run))
        return f"{printable(self.run.model)}: {figures}; {describe_inputs(self.run.inputs)}"

    def _rows(self) -> list[tuple[str, ...]]:
        worst = sorted(self.layers, key=by_impact)[:_MOST_ROWS]
        return [(printable(layer.fqn), *figures_of(layer)) for layer in worst]

    def _remarks(self) -> list[str]:
        hidden = len(self.layers) - _MOST_ROWS
        remarks = [f"{hidden} layers with less impact are in `.layers`."] * (hidden > 0)
        for finding in self.findings:
            cause = f"; {finding.cause.text}" if finding.cause else ""
            remarks.append(f"{finding.severity}[{finding.code}] {finding.message}{cause}")
        remarks += (f"{label}: {text}" for label, text in breakdown(self.run))
        return [printable(each) for each in (*remarks, *self.run.notes)]
