"""Whether a trial's failure, or its figures, are due to its edit. In doubt, a control run decides."""

from __future__ import annotations

from dataclasses import replace

from qdqlint.fixes import lowering_effects
from qdqlint.report import Conversion, Failure, Report


def breakage(baseline: Report, trial: Report) -> str | None:
    """What the script did before the edit and does not do after it."""
    converts_all = len(trial.conversions) == len(baseline.conversions)
    if converts_all and (broken := lowering_effects.breakage(baseline, trial)):
        return broken
    if trial.failure and not (converts_all and _failed_alike(baseline.failure, trial.failure)):
        return f"the edited script fails: {trial.failure.message}"
    return None if converts_all else "the edit changes the conversions"


def _failed_alike(old: Failure | None, new: Failure) -> bool:
    """What follows an exception's name may speak of nodes, which an edit renames."""
    return old is not None and old.message.partition(":")[0] == new.message.partition(":")[0]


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
