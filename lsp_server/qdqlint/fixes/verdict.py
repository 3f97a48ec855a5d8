"""What an edit really did, read from a run of the edited text."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qdqlint.fixes import lowering
from qdqlint.fixes.plan import Plan
from qdqlint.fixes.proposals import HELPS_DB
from qdqlint.report import Candidate, Conversion, Failure, Layer, QParams, Report
from qdqlint.report.layer import FLOAT
from qdqlint.rules.wording import decibels, listed, size


@dataclass(frozen=True)
class Verdict:
    sqnr_db: float | None = None
    effect: str = ""
    """For a title: "output 16.1 → 29.5 dB, +0.1 KB"."""
    objection: str | None = None
    """Why the edit is not offered."""
    restores: bool = False
    """Whether wiped-out slices of the output are back."""


def change(before: float | None, after: float | None, about: bool = False) -> str:
    if before is None or after is None:
        return "output not measured"
    return f"output {decibels(before).removesuffix(' dB')} → {'about ' * about}{decibels(after)}"


def failure_of(baseline: Report, trial: Report) -> str | None:
    """What the script did before the edit and does not do after it."""
    has_all_runs = len(trial.conversions) == len(baseline.conversions)
    if has_all_runs and (breakage := lowering.breakage(baseline, trial)):
        return breakage
    if trial.failure and not (has_all_runs and _failed_alike(baseline.failure, trial.failure)):
        return f"the edited script fails: {trial.failure.message}"
    return None if has_all_runs else "the edit changes the conversions"


def _failed_alike(old: Failure | None, new: Failure) -> bool:
    """What follows an exception's name may speak of nodes, which an edit renames."""
    return old is not None and old.message.partition(":")[0] == new.message.partition(":")[0]


def needs_control(baseline: Report, trial: Report) -> bool:
    """Whether only a run without the edit can tell if the edit is the cause of what the trial gave.

    An edit may well change the float output: under QAT, or where a model is fed a quantized model's output.
    """
    if trial.failure and trial.failure.kind == "environment":
        return False
    return bool(failure_of(baseline, trial) or _with_other_float_output(baseline, trial))


def unrelated_failure(baseline: Report, trial: Report, control: Report | None) -> Failure | None:
    """Why a trial says nothing about its edit. `control` is a second run of the script without an edit."""
    for failure in (trial.failure, control and control.failure):
        if failure and failure.kind == "environment":
            return failure
    if not control:
        return None
    if failure_of(baseline, control):
        failure = control.failure or Failure("environment", "it converts or lowers other models")
        message = f"Even without an edit, the script does not run as it did before: {failure.message}"
        return replace(failure, message=message)
    if run := _with_other_float_output(baseline, control):
        message = (
            "The float model's output differs between two runs of the same script, so trials cannot be "
            "compared. Give the script the same data and weights in every run."
        )
        return Failure("environment", message, run.location)
    return None


def _with_other_float_output(baseline: Report, other: Report) -> Conversion | None:
    for old, new in zip(baseline.conversions, other.conversions, strict=True):
        if old.fingerprint and new.fingerprint and old.fingerprint.differs_from(new.fingerprint):
            return old
    return None


def judge(plan: Plan, baseline: Report, trial: Report) -> Verdict:
    """For a trial that has no `unrelated_failure`."""
    if failure := failure_of(baseline, trial):
        return Verdict(objection=failure)
    before, after = baseline.conversions[plan.run], trial.conversions[plan.run]
    effects = [
        change(before.output.sqnr_db, after.output.sqnr_db),
        size(after.weight_bytes - before.weight_bytes, True),
    ]
    restores = _lost_slices(after) < _lost_slices(before)
    effects += ["restores the wiped-out slices"] * restores
    effects += lowering.moves(baseline, trial)
    if plan.layers and not plan.everywhere and (others := others_changed(plan, before, after)):
        effects.append(f"also changes {listed(others, 2)}")
    for index, (old, new) in enumerate(zip(baseline.conversions, trial.conversions, strict=True)):
        if index != plan.run and (
            old.output.sqnr_db != new.output.sqnr_db or others_changed(Plan(index), old, new)
        ):
            effects.append(f"also changes {old.name}: {change(old.output.sqnr_db, new.output.sqnr_db)}")

    objection = unmet_promise(plan, before, after)
    is_for_accuracy = any(keys != ("default",) for keys in plan.layers.values()) or plan.everywhere
    if is_for_accuracy and not restores and not _improves(before, after):
        objection = objection or f"it does not help ({effects[0]})"
    return Verdict(after.output.sqnr_db, ", ".join(effects), objection, restores)


def _improves(before: Conversion, after: Conversion) -> bool:
    if before.output.sqnr_db is None or after.output.sqnr_db is None:
        return not before.inputs.batches  # Without inputs, only the promise can be checked.
    return after.output.sqnr_db >= before.output.sqnr_db + HELPS_DB and _lost_slices(after) <= _lost_slices(
        before
    )


def _lost_slices(run: Conversion) -> int:
    return sum(len(wiped.indices) or 1 for wiped in run.output.wiped)


def unmet_promise(plan: Plan, before: Conversion, after: Conversion) -> str | None:
    """A new rule can split a fusion, or leave its layer in float without a word."""
    old, new = before.layers_by_name(), after.layers_by_name()
    for name, keys in plan.layers.items():
        candidate = old[name].candidate(keys[-1]) if name in old else None
        if keys[-1] == FLOAT:
            if name in new and new[name].quantized:
                return f"{name} stays quantized"
        elif candidate and not (name in new and _has(new[name], candidate)):
            return f"{name} does not get {candidate.name}"
    for key in plan.everywhere[-1:]:
        promised = [(new.get(name), found) for name, layer in old.items() if (found := layer.candidate(key))]
        if promised and not any(layer and _has(layer, candidate) for layer, candidate in promised):
            return f"no layer gets {promised[0][1].name}"
    return None


def _has(layer: Layer, candidate: Candidate) -> bool:
    if candidate.weight and not (
        layer.weight_qparams and layer.weight_qparams.label == candidate.weight.label
    ):
        return False
    if not candidate.changes_activations:
        return layer.quantized
    if candidate.activation is None:
        return not layer.input_qparams
    found = [*layer.input_qparams, *filter(None, [layer.output_qparams])]
    return any(_alike(each, candidate.activation) for each in found)


def _alike(found: QParams, promised: QParams) -> bool:
    if found.label != promised.label:
        return False
    return promised.dynamic or (found.observer, found.symmetric) == (promised.observer, promised.symmetric)


def others_changed(plan: Plan, before: Conversion, after: Conversion) -> list[str]:
    def config(layer: Layer | None) -> tuple[str, ...]:
        if not layer or not layer.quantized:
            return ()
        return tuple(each.label for each in (layer.weight_qparams, *layer.input_qparams[:1]) if each)

    new = after.layers_by_name()
    # Pooling and the like take their quantization from their input, and change with it.
    own = (layer for layer in before.layers if layer.weight_bytes or len(layer.input_qparams) > 1)
    return [
        each.fqn for each in own if each.fqn not in plan.layers and config(each) != config(new.get(each.fqn))
    ]
