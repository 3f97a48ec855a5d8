"""Pure functions from a report and the settings to findings. A rule's docstring is its manual page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from qdqlint.report import Report
from qdqlint.rules import (
    bad_calibration,
    expectation_failed,
    low_sqnr,
    missing_qconfig,
    not_delegated,
    regression,
    script_error,
    stage_mismatch,
    unshadowable_op,
    unused_override,
    weak_calibration,
)
from qdqlint.rules.finding import Finding
from qdqlint.settings import Settings


class Rule(Protocol):
    """The module of one diagnostic code."""

    CODE: str

    def check(self, report: Report, settings: Settings) -> Iterator[Finding]: ...


_ALL: tuple[Rule, ...] = (
    low_sqnr,
    missing_qconfig,
    unshadowable_op,
    unused_override,
    bad_calibration,
    weak_calibration,
    not_delegated,
    stage_mismatch,
    expectation_failed,
    regression,
    script_error,
)
RULES = {rule.CODE: rule for rule in _ALL}


def check(report: Report, settings: Settings) -> list[Finding]:
    """Worst first."""
    enabled = (rule for code, rule in RULES.items() if code not in settings.ignore or rule is script_error)
    return sorted((finding for rule in enabled for finding in rule.check(report, settings)), key=Finding.rank)


def manual(code: str) -> str:
    """In Markdown. The first paragraph stands on its own."""
    return (RULES[code].__doc__ or "").strip()
