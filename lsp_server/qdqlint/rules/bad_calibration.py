"""Observers that feed the output saw no data, only constants, or NaN or inf, so their scales mean nothing.

The usual reason is a calibration loop that calls the float model instead of the prepared one. Every layer of
such a model looks bad, so `low-sqnr` stays silent until this is put right. A float model whose own output
is all NaN or inf is reported here too, with or without observers.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.wording import listed
from qdqlint.settings import Settings

CODE = "bad-calibration"

_FAULTS = {
    "no data": (
        "saw no data",
        "the prepared model was not called before this conversion, or not on these paths",
    ),
    "constant": (
        "saw only constants",
        "every calibration input held a single value; calibrate on real inputs",
    ),
    "not finite": (
        "saw NaN or inf",
        "the calibration inputs hold such values, or the float model makes them",
    ),
}
_VOID = "its weights or its inputs hold such values; quantization is not at fault"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        if conversion.calibration and (fault := conversion.calibration.fault):
            what, why = _FAULTS[fault]
            message = f"the observers of {listed(conversion.calibration.affected)} {what}"
            yield Finding(
                CODE, "error", conversion.location, message, Cause(fault.replace(" ", "-"), why), index
            )
        elif conversion.output.is_void:
            cause = Cause("not-finite", _VOID)
            message = "the float model's output is all NaN or inf"
            yield Finding(CODE, "error", conversion.location, message, cause, index)
