"""model-changed"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Finding
from qdqlint.settings import Settings

CODE = "model-changed"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    yield from ()
