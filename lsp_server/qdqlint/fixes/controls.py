"""Whether a trial's failure, or its figures, are due to its edit. In doubt, a control run decides."""

from __future__ import annotations

from dataclasses import replace

from qdqlint.report import Conversion, Failure, Report


def breakage(baseline: Report, trial: Report) -> str | None:
    """What the script did before the edit and does not do after it."""
    converts_all = len(trial.conversions) == len(baseline.conversions)
    if converts_all and (broken := _broken_lowering(baseline, trial)):
        return broken
    # What follows an exception's name may speak of nodes, which an edit renames.
    then, now = (each.failure and each.failure.message.partition(":")[0] for each in (baseline, trial))
    if trial.failure and not (converts_all and then == now):
        return f"the edited script fails: {trial.failure.message}"
    return None if converts_all else "the edit changes the conversions"


def _broken_lowering(baseline: Report, trial: Report) -> str | None:
    stopped = trial.failure.message if trial.failure else "the script no longer gets that far"
    if len(trial.lowerings) < len(baseline.lowerings):
        return f"the edit breaks the lowering: {stopped}"
    for before, after in zip(baseline.lowerings, trial.lowerings, strict=False):
        matched = not any(stage.comparison and stage.comparison.is_mismatch for stage in before.stages)
        for new in (after.stage(stage.name) for stage in before.stages if not stage.failure):
            if new is None:
                return f"the edit breaks the lowering: {stopped}"
            if new.failure:
                return f"the edit breaks the lowering: {new.failure.message}"
            if matched and new.comparison and new.comparison.is_mismatch:
                return f"with the edit, the {new.name} stage leaves tolerance"
    return None


def needs_control(baseline: Report, trial: Report) -> bool:
    """Whether only a run without the edit can tell if the edit is the cause of what the trial gave.

    An edit may well change the float output: under QAT, or where a model is fed a quantized model's output.
    """
    if trial.failure and trial.failure.kind == "environment":
        return False
    return bool(breakage(baseline, trial) or _with_other_float_output(baseline, trial))


def unrelated_failure(baseline: Report, trial: Report, control: Report | None) -> Failure | None:
    """Why a trial says nothing about its edit. `control` is a second run of the script without an edit."""
    for failure in (trial.failure, control and control.failure):
        if failure and failure.kind == "environment":
            return failure
    if not control:
        return None
    if breakage(baseline, control):
        failure = control.failure or Failure("environment", "it converts or lowers other models")
        message = f"Even without an edit, the script does not run as it did before: {failure.message}"
        return replace(failure, message=message)
    if conversion := _with_other_float_output(baseline, control):
        message = (
            "The float model's output differs between two runs of the same script, so trials cannot be "
            "compared. Give the script the same data and weights in every run."
        )
        return Failure("environment", message, conversion.location)
    return None


def _with_other_float_output(baseline: Report, other: Report) -> Conversion | None:
    for old, new in zip(baseline.conversions, other.conversions, strict=True):
        if old.fingerprint and new.fingerprint and old.fingerprint.differs_from(new.fingerprint):
            return old
    return None
