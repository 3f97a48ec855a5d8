"""The calibration data is scaled or shifted unlike the data that the quantized model is used on.

    calibration saw input from 0 to 1, but the model is used on -2 to 2.44

The usual reason is a normalization that only one of the two gets. The scales then clip the real data, or
waste their steps on a range that it never fills. Give both the same preprocessing. The fix maps the
calibration inputs to the mean and deviation of the others; put your own preprocessing in its place.

An input is reported if its deviation differs by a factor of 1.7 or its mean by 0.7 deviations, and by more
than chance explains. That must also cost the output 6 dB, and leave it less than 10 dB above
`sqnr-threshold-db`. Constant inputs do not count as use, nor does noise after calibration on real data.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Location, Report
from qdqlint.report.calibration import Mismatch, Spread
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.fix_types import RescaleArgument
from qdqlint.rules.wording import decibels, number
from qdqlint.settings import Settings

CODE = "calibration-mismatch"

_COSTS_DB = 6.0
_MARGIN_DB = 10.0
_AHEAD_OF_LAYERS = 2.0
"""As a harm. The clipping in single layers follows from this."""


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        if not (conversion.calibration and (found := conversion.calibration.mismatch)):
            continue
        if found.used_sqnr_db > min(
            found.calibrated_sqnr_db - _COSTS_DB, settings.sqnr_threshold_db + _MARGIN_DB
        ):
            continue
        before, after, fed_at = found.calibrated, found.used, conversion.calibration.location
        message = (
            f"calibration saw {found.input} from {_span(before)}, but the model is used on {_span(after)}"
        )
        cause = Cause(
            "preprocessing",
            f"its mean and deviation are {_moments(before)} in calibration, but {_moments(after)} in use; "
            f"the output has {decibels(found.calibrated_sqnr_db)} on the first and "
            f"{decibels(found.used_sqnr_db)} on the second; give both the same preprocessing",
        )
        place, fix = fed_at or conversion.location, _fix(found, fed_at, index)
        yield Finding(CODE, "warning", place, message, cause, index, harm=_AHEAD_OF_LAYERS, fix=fix)


def _span(spread: Spread) -> str:
    return f"{number(spread.low)} to {number(spread.high)}"


def _moments(spread: Spread) -> str:
    return f"{number(spread.mean)} ± {number(spread.std)}"


def _fix(found: Mismatch, fed_at: Location | None, index: int) -> RescaleArgument | None:
    if fed_at is None or found.position is None:
        return None
    gain = found.used.std / found.calibrated.std
    title = "Scale the calibration inputs like those that the model is used on"
    return RescaleArgument(
        index, title, fed_at, found.position, gain, found.used.mean - gain * found.calibrated.mean
    )
