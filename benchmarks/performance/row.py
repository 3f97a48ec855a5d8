"""One line of the table."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    """The two figures, with their units."""
    result: str
    target: str
    is_met: bool

    def markdown(self) -> str:
        verdict = self.result if self.is_met else f"{self.result}, **missed**"
        return f"| {self.what} | {self.measured} | {verdict} | {self.target} |"
