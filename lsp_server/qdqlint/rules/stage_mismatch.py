"""The converted model does not compute what the fake-quantized one did, so training tuned another model.

Conversion should only change how the same rounding is carried out. The usual reasons for more are fake
quantization that was switched off, scales that were frozen while the weights moved on, and a kernel that
rounds or saturates in another way. Both models are compared in evaluation mode, with observers off.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Output, Report
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.wording import decibels
from qdqlint.settings import Settings

CODE = "stage-mismatch"

_UNROUNDED_DB = 80.0
"""No 8-bit rounding leaves a model this close to float."""


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, run in enumerate(report.runs):
        error = run.output.converted_against_fake
        is_uncalibrated = run.calibration and run.calibration.fault
        if error and error.sqnr_db < settings.sqnr_threshold_db and not is_uncalibrated:
            message = f"the converted model is {decibels(error.sqnr_db)} from the fake-quantized one"
            yield Finding(CODE, "error", run.location, message, _cause(run.output), index)


def _cause(output: Output) -> Cause | None:
    trained = output.fake_against_float
    if trained is None:
        return None
    if trained.sqnr_db >= _UNROUNDED_DB:
        return Cause("fake-quantization-off", "fake quantization is off, so the trained model rounds nothing")
    return Cause(
        "train-deploy",
        f"against float, the fake-quantized model has {decibels(trained.sqnr_db)} "
        f"and the converted one {decibels(output.sqnr_db)}",
    )
