"""A stage on the way to the device fails, or does not compute what the stage before it did.

    sigmoid is the first layer in which the edge program differs from the exported one: output at ...

What you deploy is then not the model that you measured. Each stage of an ExecuTorch lowering that can run on
this machine gets the same inputs. A value may be off by `atol` + `rtol` × its size + `qtol` quantization
steps, except in the `quantized` stage, which is meant to differ. Change the layer or the pass that is at
fault, or widen those settings. Where no layer is out of tolerance and only their rounding adds up, this is a
hint. A script that lowers the float model, and never the converted one, is reported too. So is its own
call of `Method.execute` on an input that the runtime misreads, because it was exported in another layout.

Under QAT, the converted model is reported if its SQNR against the fake-quantized one is under
`sqnr-threshold-db`. Look for fake quantization that was switched off, scales that were frozen while the
weights moved on, or a kernel that rounds in another way. Both models run in eval mode, with observers off.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Lowering, Output, Report
from qdqlint.report.lowering import Deviation, MisreadInput, Stage, StageComparison, StageFailure
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.wording import counted, decibels
from qdqlint.settings import Settings

CODE = "stage-mismatch"

_UNROUNDED_DB = 80.0
"""No 8-bit rounding leaves a model this close to float."""


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        error = conversion.output.converted_against_fake
        is_uncalibrated = conversion.calibration and conversion.calibration.fault
        if error and error.sqnr_db < settings.sqnr_threshold_db and not is_uncalibrated:
            message = f"the converted model is {decibels(error.sqnr_db)} from the fake-quantized one"
            yield Finding(CODE, "error", conversion.location, message, _cause(conversion.output), index)
    for lowering in report.lowerings:
        if lowering.float_of_run is not None:
            yield _float_program(lowering, lowering.float_of_run, report)
        if lowering.misread_input:
            yield _misread(lowering, lowering.misread_input)
        for stage in lowering.stages:
            if stage.failure:
                yield _failure(lowering, stage, stage.failure)
            elif (found := stage.comparison) and found.deviation and not found.deviation.is_tolerated:
                yield _mismatch(lowering, stage, found, found.deviation)


def _float_program(lowering: Lowering, index: int, report: Report) -> Finding:
    message = f"the float program is lowered to {lowering.destination}, and the quantized one never is"
    advice = f"export and lower what `convert_pt2e` returns ({report.conversions[index].name})"
    return Finding(CODE, "error", lowering.location, message, Cause("float-program", advice), index)


def _misread(lowering: Lowering, found: MisreadInput) -> Finding:
    given, exported, argument = "channels-last", "contiguous", ""
    if not found.is_channels_last:
        given, exported, argument = exported, given, "memory_format=torch.channels_last"
    message = (
        f"input {found.position} is {given}, and the runtime reads it as {exported}: "
        f"{decibels(found.sqnr_db)} against the output for a {exported} copy"
    )
    advice = f"the program was exported for {exported} input; call `.contiguous({argument})` on it"
    place = found.location or lowering.location
    return Finding(CODE, "error", place, message, Cause("memory-layout", advice), lowering.run)


def _failure(lowering: Lowering, stage: Stage, failure: StageFailure) -> Finding:
    if failure.during == "running":
        trouble = f"fails when the {stage.name} program runs"
    else:
        trouble = f"cannot be lowered to {lowering.destination if lowering.backend else 'ExecuTorch'}"
    site, cause = failure.site, Cause(f"{failure.during}-failed", failure.message)
    message = f"{site.layer if site else 'the model'} {trouble}"
    place = (site and site.location) or stage.location or lowering.location
    return Finding(CODE, "error", place, message, cause, lowering.run, site.layer if site else None)


def _mismatch(lowering: Lowering, stage: Stage, comparison: StageComparison, deviation: Deviation) -> Finding:
    where = f" for {lowering.destination}" * (stage.name in ("lowered", "serialized"))
    stages = f"the {stage.name} program{where} differs from the {comparison.against} one"
    overall = f"{_described(deviation)}; {decibels(comparison.sqnr_db)} on {stage.ran_on}"
    call = stage.location or lowering.location
    if divergence := comparison.divergence:
        site = divergence.site
        message = f"{site.layer} is the first layer in which {stages}: {_described(divergence.deviation)}"
        cause = Cause("diverges", f"the model's {overall}")
        return Finding(CODE, "error", site.location or call, message, cause, lowering.run, site.layer)
    if comparison.accumulated:
        cause = Cause("accumulated", "each layer is within tolerance, and their rounding differences add up")
        return Finding(CODE, "hint", call, f"{stages}: {overall}", cause, lowering.run)
    cause = Cause("unlocated", f"no layer is named, because {comparison.unlocated}")
    return Finding(CODE, "error", call, f"{stages}: {overall}", cause, lowering.run)


def _described(deviation: Deviation) -> str:
    if deviation.malformed:
        return f"{deviation.tensor} {deviation.malformed}"
    steps = f"{deviation.error / deviation.step:.0f} steps; " if deviation.step else ""
    return (
        f"{deviation.tensor} at {list(deviation.index)} is {deviation.found:.4g}, "
        f"not {deviation.expected:.4g}"
        f" ({steps}{deviation.outside:,} of {counted(deviation.values, 'value')} out of tolerance)"
    )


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
