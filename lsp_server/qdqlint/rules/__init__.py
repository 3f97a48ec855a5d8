"""Pure functions from a report and the settings to findings. A rule's docstring is its manual page."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import Protocol, cast

from qdqlint.report import Report
from qdqlint.rules.finding import Finding
from qdqlint.rules.unexplained_error import UNEXPLAINED
from qdqlint.settings import CODES, Settings


class Rule(Protocol):
    """The module of one diagnostic code. `low_sqnr.py` is that of `low-sqnr`."""

    CODE: str

    def check(self, report: Report, settings: Settings) -> Iterator[Finding]: ...


RULES = {code: cast(Rule, import_module(f"{__name__}.{code.replace('-', '_')}")) for code in CODES}
_MISTAKES = ("bad-calibration", "calibration-mismatch", "model-changed", "non-finite")


def is_a_mistake(finding: Finding) -> bool:
    """One concerns a whole model, and has a cure of its own. Another config would at best hide it."""
    return finding.code in _MISTAKES or bool(finding.cause and finding.cause.kind == UNEXPLAINED)


def check(report: Report, settings: Settings) -> list[Finding]:
    """Worst first."""
    enabled = (rule for code, rule in RULES.items() if code not in settings.ignore or code == "script-error")
    return sorted((finding for rule in enabled for finding in rule.check(report, settings)), key=Finding.rank)


def manual(code: str) -> str:
    """In Markdown. The first paragraph stands on its own."""
    return (RULES[code].__doc__ or "").strip()


def advice(code: str) -> str:
    """The paragraph of the manual that follows its example, and says what to do."""
    return " ".join(manual(code).split("\n\n")[2].split())
