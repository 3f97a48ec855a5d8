"""A rule of the config changes nothing: it matches no layer, loses to another rule, or is ignored.

This is read from what the library really did, not from what the rule says. A rule that serves several models
is reported only if it does nothing for any of them. For a misspelled name, the fix writes the nearest one.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from pathlib import PurePath

from qdqlint.report import Conversion, Location, Override, Report
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.wording import listed
from qdqlint.settings import Settings

CODE = "unused-override"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    settled = {_identity(each) for run in report.conversions for each in run.overrides if _is_used(each, run)}
    for index, run in enumerate(report.conversions):
        for override in run.overrides:
            if _identity(override) not in settled:
                settled.add(_identity(override))
                yield _finding(override, run, index)


def _identity(override: Override) -> tuple[Location | None, str, str]:
    return override.location, override.scope, override.pattern


def _is_used(override: Override, run: Conversion) -> bool:
    if override.taken or override.scope in ("global", "filter"):
        return True
    if override.scope == "nodes" and not override.covered:  # It may well mean nodes that are no layer.
        return not override.failure
    # Excluding a module that has nothing to quantize says what the user means, and does no harm.
    exists = override.scope not in ("name", "regex") or override.pattern in run.modules
    return override.excludes and exists and not override.covered


def _finding(override: Override, run: Conversion, index: int) -> Finding:
    rule = (
        f'the rule for "{override.pattern}"'
        if override.scope in ("name", "regex")
        else f"the rule for {override.pattern}"
    )
    nearest, cause = None, None
    if override.beaten_by is not None:
        message = f"{rule} is overridden by {_describe(run.overrides[override.beaten_by])}"
    elif override.covered:
        message = f"{rule} has no effect on {listed(override.covered)}"
        layers = run.layers_by_name()
        reasons = (override.failure, *(layers[name].left_in_float for name in override.covered))
        cause = next((Cause("ignored", reason) for reason in reasons if reason), None)
    elif override.scope == "name" and override.pattern not in run.modules:
        nearest = nearest_name(override.pattern, run)
        message = f"{rule} matches no layer" + (f'; did you mean "{nearest}"?' if nearest else "")
    else:
        message = f"{rule} matches no layer that can be quantized"
        cause = Cause("ignored", override.failure) if override.failure else None
    location = override.location or run.location
    return Finding(
        CODE, "warning", location, message, cause, index, quoted=override.pattern, suggestion=nearest
    )


def _describe(override: Override) -> str:
    what = "the global config" if override.scope == "global" else f'the one for "{override.pattern}"'
    return (
        f"{what} at {PurePath(override.location.path).name}:{override.location.line}"
        if override.location
        else what
    )


def nearest_name(pattern: str, run: Conversion) -> str | None:
    # A wrapper module's prefix is as easy to forget as a letter.
    by_suffix = [name for name in run.modules if name.endswith(f".{pattern}") or pattern.endswith(f".{name}")]
    if len(by_suffix) == 1:
        return by_suffix[0]
    return next(iter(difflib.get_close_matches(pattern, run.modules, n=1, cutoff=0.6)), None)
