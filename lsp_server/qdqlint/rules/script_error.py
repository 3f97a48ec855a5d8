"""The script raised, crashed, passed a limit, or made no quantization call that qdqlint knows.

    FileNotFoundError: [Errno 2] No such file or directory: 'weights.pt'

The error is on the deepest line of your own code, or else on the script's first line. What was measured
before it is still reported. If you quantize by hand, call `qdqlint.compare` in the script. A fault of
qdqlint's own has this code too: its message says so, and names a log to attach to a bug report.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Finding
from qdqlint.settings import Settings

CODE = "script-error"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    if report.failure:
        yield Finding(CODE, "error", report.failure.location, report.failure.message)
