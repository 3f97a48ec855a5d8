"""What a fix does to the output, the size and the lowering."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from qdqlint.fixes import lowering_effects
from qdqlint.fixes.controls import breakage
from qdqlint.fixes.estimates import HELPS_DB, WORTH_SHOWING_DB, EstimatedEffect
from qdqlint.fixes.plans import float_changes
from qdqlint.planner.forecast import judged_db, unfitted_pair
from qdqlint.planner.intervals import kl_interval, sqnr_interval
from qdqlint.report import Candidate, Conversion, Layer, Output, QParams, Report
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import FLOAT
from qdqlint.report.repairs import LIBRARY_REPAIRS
from qdqlint.rules.fix_types import Fix, SetConfig
from qdqlint.rules.wording import decibels, listed, number, size, slices


@dataclass(frozen=True)
class MeasuredEffect:
    """What a fix really did, read from a trial of its edit."""

    sqnr_db: float | None = None
    text: str = ""
    """For a title: "output 16.1 → 29.5 dB, +0.1 KB"."""
    objection: str | None = None
    """Why the edit is not offered."""
    restores: bool = False
    """Whether wiped-out slices of the output are back."""
    quality_db: float | None = None
    """What fixes are ranked by: `Output.quality_db`, without the inputs that a repair was fitted to."""
    kl_divergence: float | None = None
    weight_bytes: int | None = None
    only_lacks_gain: bool = False
    """Whether the objection is no more than that the output gets no better."""


def output_change(before: float | None, after: float | None, about: bool = False) -> str:
    if before is None or after is None:
        return "output not measured"
    return f"output {decibels(before).removesuffix(' dB')} → {'about ' * about}{decibels(after)}"


def loss_change(before: Output, after: Output) -> str:
    """A language model's SQNR may fall while its predictions get better, so their divergence comes first."""
    output = output_change(before.sqnr_db, after.sqnr_db)
    if before.loss != "kl" or before.kl_divergence is None or after.kl_divergence is None:
        return output
    return f"KL {number(before.kl_divergence)} → {number(after.kl_divergence)}, {output}"


def unfitted_change(before: Conversion, after: Conversion) -> str | None:
    """Such as "KL 0.31 → 0.15". None unless `after` has repairs."""
    if not (pair := unfitted_pair(before, after)):
        return None
    is_kl = before.output.loss == "kl"
    old, new = (kl_interval(each) if is_kl else sqnr_interval(each) for each in pair)
    if not (old and new):
        return None
    return f"KL {number(old.value)} → {number(new.value)}" if is_kl else output_change(old.value, new.value)


def judged_change(before: Conversion, after: Conversion) -> str:
    """Repairs get no credit for the inputs that they were fitted to."""
    return unfitted_change(before, after) or loss_change(before.output, after.output)


def describe_estimate(estimate: EstimatedEffect, report: Report) -> str:
    conversion = report.conversions[estimate.fix.conversion_index]
    output = output_change(conversion.output.sqnr_db, estimate.sqnr_db(conversion), about=True)
    if conversion.output.loss == "kl" and (before := conversion.output.kl_divergence) is not None:
        output = f"KL {number(before)} → about {number(before * estimate.remaining)}"
    if wiped := _wiped_by(estimate.fix, conversion):  # The whole output's figure hardly sees those.
        output = f"may restore {wiped}" + f", {output}" * (abs(estimate.gain_db) >= WORTH_SHOWING_DB)
    risks = lowering_effects.risks(estimate.fix, report)
    time = _added_time(estimate.fix, conversion.repairs.estimated_s, "about ")
    return ", ".join([output, size(estimate.added_bytes, signed=True), *time, *risks])


def _wiped_by(fix: SetConfig, conversion: Conversion) -> str:
    """The parts of the output that one of the fix's layers wipes out."""
    layers = conversion.layers if conversion.output.wiped else ()
    return listed([slices(each) for layer in layers if layer.fqn in fix.layers for each in layer.wipes], 2)


def _restored(before: Conversion, after: Conversion) -> str:
    lost = listed([slices(each) for each in before.output.wiped], 2)
    return f"restores {'a part of ' * bool(after.output.wiped)}{lost}"


def _added_time(fix: SetConfig, time_s: float | None, about: str = "") -> list[str]:
    if time_s is None or not fix.repairs:
        return []
    return [f"adds {about}{time_s:.0f} s" if time_s >= 1 else "adds under 1 s"]


def measured_effect(fix: Fix, baseline: Report, trial: Report) -> MeasuredEffect:
    """For a trial that has no `unrelated_failure`."""
    if broken := breakage(baseline, trial):
        return MeasuredEffect(objection=broken)
    if fix.conversion_index is None:
        return MeasuredEffect(text=", ".join(lowering_effects.moves(baseline, trial)))
    before, after = baseline.conversions[fix.conversion_index], trial.conversions[fix.conversion_index]
    # Other fixes mend a mistake. They promise no qconfig, and are right whether or not the output gains.
    promised = fix if isinstance(fix, SetConfig) else SetConfig(fix.conversion_index)
    restores = restores_slices(before, after)
    parts = [*figures_changed(before, after), *[_restored(before, after)] * restores]
    if unfitted := unfitted_change(before, after):
        parts[0] = f"{unfitted} on unfitted inputs"
    elif is_fitted_by_the_library(promised, after):
        parts[0] += " counting its calibration data"
    applied_s = after.repairs.applied_s
    parts += _added_time(promised, applied_s and applied_s - (before.repairs.applied_s or 0.0))
    floats = float_changes(promised, before, after)
    if unnamed := [name for name in floats.asked if FLOAT not in promised.layers.get(name, ())]:
        parts.append(f"leaves {listed(unnamed, 2)} with float weights")
    parts += lowering_effects.moves(baseline, trial)
    if promised.layers and not promised.everywhere and (others := others_changed(promised, before, after)):
        parts.append(f"also changes {listed(others, 2)}")
    for index, (old, new) in enumerate(zip(baseline.conversions, trial.conversions, strict=True)):
        old_db, new_db = old.output.sqnr_db, new.output.sqnr_db
        if index != fix.conversion_index and (old_db != new_db or reconfigured(old, new)):
            parts.append(f"also changes {old.name}: {loss_change(old.output, new.output)}")

    objection = unmet_promise(promised, before, after)
    if fix is promised and floats.unasked:
        objection = objection or f"it moves {listed(floats.unasked)} to float unasked"
    swaps = any(keys != ("default",) for keys in promised.layers.values())
    is_for_accuracy = swaps or promised.everywhere or promised.repairs
    mends = restores or lowering_effects.becomes_lowerable(before, after)
    only_lacks_gain = bool(is_for_accuracy) and not (objection or mends or _improves(before, after))
    return MeasuredEffect(
        after.output.sqnr_db,
        ", ".join(parts),
        f"it does not help ({parts[0]})" if only_lacks_gain else objection,
        restores,
        _quality_db(before, after),
        after.output.kl_divergence,
        after.weight_bytes,
        only_lacks_gain,
    )


def is_fitted_by_the_library(fix: SetConfig, after: Conversion) -> bool:
    """A library fits its repair to all of calibration's batches, so figures on those flatter it."""
    is_on_new_calls = 0 < after.history.called_batches <= after.inputs.held_out
    return bool(LIBRARY_REPAIRS.intersection(fix.repairs) and after.inputs.calibrated and not is_on_new_calls)


def figures_changed(before: Conversion, after: Conversion) -> list[str]:
    output = loss_change(before.output, after.output)
    return [output, size(after.weight_bytes - before.weight_bytes, signed=True)]


def _quality_db(before: Conversion, after: Conversion) -> float | None:
    is_judged = after.output.quality_db is not None and unfitted_pair(before, after)
    return judged_db(after, before, before.output.loss) if is_judged else after.output.quality_db


def _improves(before: Conversion, after: Conversion) -> bool:
    old_db, new_db = before.output.quality_db, _quality_db(before, after)
    if old_db is None or new_db is None:
        return not before.inputs.batches  # Without inputs, only the promise can be checked.
    wipes_more = before.output.has_a_good_total and _lost_slices(after) > _lost_slices(before)
    return new_db >= old_db + HELPS_DB and not wipes_more


def restores_slices(before: Conversion, after: Conversion) -> bool:
    return after.output.has_a_good_total and _lost_slices(after) < _lost_slices(before)


def _lost_slices(conversion: Conversion) -> int:
    return sum(len(wiped.indices) or 1 for wiped in conversion.output.wiped)


def unmet_promise(fix: SetConfig, before: Conversion, after: Conversion) -> str | None:
    """Why a layer did not get its candidate. An override can split a fusion, or be ignored."""
    old, new = before.layers_by_name(), after.layers_by_name()
    for name, keys in fix.layers.items():
        candidate = old[name].candidate(keys[-1]) if name in old else None
        if keys[-1] == FLOAT:
            if name in new and new[name].quantized:
                return f"{name} stays quantized"
        elif candidate and not _got(old[name], new.get(name), (*fix.everywhere, *keys)):
            return f"{name} does not get {candidate.name}"
    for key in fix.everywhere[-1:]:
        promised = {name: found for name, layer in old.items() if (found := layer.candidate(key))}
        if promised and not any(_got(old[name], new.get(name), fix.everywhere) for name in promised):
            return f"no layer gets {next(iter(promised.values())).name}"
    return None


def _got(before: Layer, after: Layer | None, keys: Keys) -> bool:
    """Whether it has the last key's candidate. Other activations may keep an earlier key's weight."""
    *earlier, last = filter(None, map(before.candidate, keys))
    keeps_the_weight = last.changes_activations or last.weight == before.weight_qparams
    weights = [last.weight, *(each.weight for each in earlier if each.weight and keeps_the_weight)]
    variants = (
        replace(last, weight=x, activation=y) for x in weights for y in _laid_over(before, last, earlier)
    )
    return after is not None and any(_has(after, each) for each in variants)


def _laid_over(layer: Layer, last: Candidate, earlier: Sequence[Candidate]) -> Iterator[QParams | None]:
    """The last candidate's activations, also with what it leaves as it is taken from an earlier one."""
    yield (own := last.activation)
    now = next(iter(layer.input_qparams), layer.output_qparams)
    for other in filter(None, (each.activation for each in earlier)):
        if own and now:
            kept = (x for x in ("observer", "symmetric") if getattr(own, x) == getattr(now, x))
            yield replace(own, **{name: getattr(other, name) for name in kept})


def _has(layer: Layer, candidate: Candidate) -> bool:
    weight, promised = layer.weight_qparams, candidate.activation
    if wanted := candidate.weight:
        # A group that spans a whole row reads as one scale per channel.
        as_rows = replace(wanted, granularity="per-channel", group_size=None) if wanted.group_size else wanted
        if not weight or weight.label not in (wanted.label, as_rows.label):
            return False
    if not candidate.changes_activations:
        return layer.quantized
    if promised is None:
        # An fp16 kernel is told of its input, but takes it as it is.
        return all(each.dtype == "float16" and each.dynamic for each in layer.input_qparams)
    kind = attrgetter("label") if promised.dynamic else attrgetter("label", "observer", "symmetric")
    return any(each and kind(each) == kind(promised) for each in (*layer.input_qparams, layer.output_qparams))


def side_effect(before: Conversion, after: Conversion, most_bytes: float) -> str | None:
    """The harm, if any, that a fix for one model does to another, which the same line may configure."""
    old, new = before.fingerprint, after.fingerprint
    if old and new and old.differs_from(new) and not reconfigured(before, after):
        return None  # It only gets other inputs, from the model that was fixed.
    if after.weight_bytes > max(before.weight_bytes, most_bytes):
        return "outgrows its size limit"
    old_db, new_db = before.output.quality_db, after.output.quality_db
    is_worse = old_db is not None and new_db is not None and new_db < old_db - HELPS_DB
    has_to_shrink = before.weight_bytes > most_bytes
    return "gets worse" if is_worse and not has_to_shrink else None


def others_changed(fix: SetConfig, before: Conversion, after: Conversion) -> list[str]:
    """The layers whose config changed although the fix does not name them."""
    return [name for name in reconfigured(before, after) if name not in fix.layers]


def reconfigured(before: Conversion, after: Conversion) -> list[str]:
    """The conversion's own layers whose formats differ."""

    def config(layer: Layer | None) -> tuple[str, ...]:
        if not layer or not layer.quantized:
            return ()
        return tuple(each.label for each in (layer.weight_qparams, *layer.input_qparams[:1]) if each)

    new = after.layers_by_name()
    # Pooling and the like take their quantization from their input, and change with it.
    own = (layer for layer in before.own_layers if layer.weight_bytes or len(layer.input_qparams) > 1)
    return [x.fqn for x in own if config(x) != config(new.get(x.fqn))]
