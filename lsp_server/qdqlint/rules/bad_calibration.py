"""Observers that feed the output saw no data, only constants, or NaN or inf, so their scales mean nothing.

    the observers of encoder and head saw no data

The usual reason is a calibration loop that calls the float model. Call the model that `prepare` returned, on
real inputs. Until then every layer looks bad, so `low-sqnr` is silent and `qdqlint fix` does not start.
In ModelOpt, the reason is a `forward_loop` that is missing or feeds nothing to the model that it is given.
A float model whose own output is all NaN or inf is reported here too.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.wording import listed
from qdqlint.settings import Settings

CODE = "bad-calibration"

_SEEN = {"no data": "no data", "constant": "only constants", "not finite": "NaN or inf"}
_WHY = {
    "no data": "the prepared model was not called before this conversion, or not on these paths",
    "constant": "every calibration input held a single value; calibrate on real inputs",
    "not finite": "the calibration inputs hold such values, or the float model makes them",
}
_NO_LOOP = (
    "`forward_loop` is missing, or did not call the model that it was given; "
    "ModelOpt goes on without calibration, so this is not the model that you would deploy"
)
_VOID = "its weights or its inputs hold such values; quantization is not at fault"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        if conversion.calibration and (fault := conversion.calibration.fault):
            is_modelopt = conversion.flow == "modelopt"
            why = _NO_LOOP if is_modelopt and fault == "no data" else _WHY[fault]
            cause, watchers = (
                Cause(fault.replace(" ", "-"), why),
                "quantizers" if is_modelopt else "observers",
            )
            message = f"the {watchers} of {listed(conversion.calibration.affected)} saw {_SEEN[fault]}"
            yield Finding(CODE, "error", conversion.location, message, cause, index)
        elif conversion.output.is_void:
            cause = Cause("not-finite", _VOID)
            message = "the float model's output is all NaN or inf"
            yield Finding(CODE, "error", conversion.location, message, cause, index)
