"""An override in your config changes nothing: it matches no layer, loses to another, or comes too late.

    the rule for "clasifier" matches no layer; did you mean "classifier"?

The layer that you meant is then not quantized as you intended, and the library does not say so. Correct the
override or remove it. For a mistyped name, the fix writes the nearest one. For a pattern in another library's
syntax, it writes one that this library reads. For a qconfig that is set after `prepare`, it moves the line
ahead of that call. An argument that `BitsAndBytesConfig` does not know is reported too, and corrected.

An override that serves several models is reported only if it does nothing for any of them. The global config
is reported only if it comes too late, and the exclusion of a module that has nothing to quantize never is.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from pathlib import PurePath

from qdqlint.report import Conversion, Location, Override, Report
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.fix_types import MoveConfig, RenamePattern
from qdqlint.rules.wording import listed
from qdqlint.settings import Settings

CODE = "unused-override"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    overrides = ((each, conversion) for conversion in report.conversions for each in conversion.overrides)
    settled = {_identity(each) for each, conversion in overrides if _is_used(each, conversion)}
    in_time = {
        x.location for each in report.conversions for x in each.overrides if x.location not in _late(each)
    }
    for index, conversion in enumerate(report.conversions):
        for location in _late(conversion):
            if location not in in_time:
                in_time.add(location)
                yield _late_finding(location, conversion, index)
        for override in conversion.overrides:
            if _identity(override) not in settled and override.location not in _late(conversion):
                settled.add(_identity(override))
                yield _finding(override, conversion, index)


def _late(conversion: Conversion) -> tuple[Location, ...]:
    return conversion.calibration.late_config if conversion.calibration else ()


def _late_finding(location: Location, conversion: Conversion, index: int) -> Finding:
    prepared = conversion.config.used if conversion.config else None
    message = "this qconfig is set too late, and has no effect"
    message += ": nothing is quantized" * (not any(layer.quantized for layer in conversion.layers))
    where = f" at {PurePath(prepared.path).name}:{prepared.line}" if prepared else ""
    cause = Cause(
        "ignored", f"it comes after `prepare`{where}, which has read the config and placed the observers"
    )
    fix = MoveConfig(index, "Set the qconfig before `prepare`", location, prepared) if prepared else None
    return Finding(CODE, "warning", location, message, cause, index, fix=fix)


def _identity(override: Override) -> tuple[Location | None, str, str]:
    return override.location, override.scope, override.pattern


def _is_used(override: Override, conversion: Conversion) -> bool:
    if override.taken or override.scope in ("global", "filter"):
        return True
    if override.respelled:
        return False
    if override.scope == "nodes" and not override.covered:  # It may well mean nodes that are no layer.
        return not override.failure
    # Excluding a module that has nothing to quantize says what the user means, and does no harm.
    exists = override.scope not in ("name", "regex") or override.pattern in conversion.modules
    return override.excludes and exists and not override.covered


def _finding(override: Override, conversion: Conversion, index: int) -> Finding:
    quote = '"' * (override.scope in ("name", "regex"))
    subject = f"the rule for {quote}{override.pattern}{quote}"
    cause, is_argument = None, override.scope == "argument"
    if (nearest := override.respelled) or is_argument:
        unknown = f'the config ignores the argument "{override.pattern}"'
        message = unknown if is_argument else f"{subject} matches no layer"
        message += f'; did you mean "{nearest}"?' if nearest else ""
        cause = Cause("ignored", override.failure) if override.failure else None
    elif override.beaten_by is not None:
        message = f"{subject} is overridden by {_describe(conversion.overrides[override.beaten_by])}"
    elif override.covered:
        message = f"{subject} has no effect on {listed(override.covered)}"
        layers = conversion.layers_by_name()
        reasons = (override.failure, *(layers[name].left_in_float for name in override.covered))
        cause = next((Cause("ignored", reason) for reason in reasons if reason), None)
    elif override.scope == "name" and override.pattern not in conversion.modules:
        nearest = _nearest_name(override.pattern, conversion.modules)
        message = f"{subject} matches no layer" + (f'; did you mean "{nearest}"?' if nearest else "")
    else:
        message = f"{subject} matches no layer that can be quantized"
        cause = Cause("ignored", override.failure) if override.failure else None
    location = override.location or conversion.location
    fix = RenamePattern(index, location, override.pattern, nearest, is_argument) if nearest else None
    return Finding(CODE, "warning", location, message, cause, index, quoted=override.pattern, fix=fix)


def _describe(override: Override) -> str:
    what = "the global config" if override.scope == "global" else f'the one for "{override.pattern}"'
    where = override.location
    return f"{what} at {PurePath(where.path).name}:{where.line}" if where else what


def _nearest_name(pattern: str, modules: tuple[str, ...]) -> str | None:
    # A wrapper module's prefix is as easy to forget as a letter.
    by_suffix = [name for name in modules if name.endswith(f".{pattern}") or pattern.endswith(f".{name}")]
    if len(by_suffix) == 1:
        return by_suffix[0]
    return next(iter(difflib.get_close_matches(pattern, modules, n=1, cutoff=0.6)), None)
