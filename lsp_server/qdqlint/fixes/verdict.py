"""What is said of a search's result: its figures, how sure they are, and what it costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from qdqlint.fixes.effects import (
    figures_changed,
    is_fitted_by_the_library,
    judged_change,
    others_changed,
    unfitted_change,
)
from qdqlint.fixes.outcomes import Outcome, Outcomes
from qdqlint.fixes.plans import float_changes, weight_share
from qdqlint.fixes.titles import config_phrase, name_layers
from qdqlint.planner.goal import Goal, agreement, held_back
from qdqlint.planner.intervals import Interval, agreement_interval, kl_interval, sqnr_interval
from qdqlint.planner.moves import is_float
from qdqlint.planner.size_limit import average_bits
from qdqlint.report import Conversion, Output, Report
from qdqlint.report.backend_limits import limits_of
from qdqlint.report.figures import noise_ratio
from qdqlint.report.output import Loss
from qdqlint.report.repairs import EQUALIZE
from qdqlint.rules.summary import is_all_float
from qdqlint.rules.wording import counted, decibels, listed, number, percent, size, slices

_MOST_NAMES = 12
_MOST_KEPT_NAMES = 3
_SAME_DB = 0.01
_SAME_PERPLEXITY = 1e-3
_LARGER_AS_SAVED = 1.05
_NOTABLE_COMPUTE = 0.05


@dataclass(frozen=True)
class Verdict:
    """A model's figures on the inputs that no plan was chosen on."""

    inputs: int
    sqnr_db: Interval | None
    kl_divergence: Interval | None
    agreement: Interval | None


def verdict_of(conversion: Conversion) -> Verdict | None:
    """None if the script has too few batches to hold one back."""
    if not (samples := held_back(conversion)):
        return None
    divergence = kl_interval(samples) if conversion.output.loss == "kl" else None
    return Verdict(
        sum(x.rows for x in samples), sqnr_interval(samples), divergence, agreement_interval(samples)
    )


def float_layers(conversion: Conversion) -> list[str]:
    """Those with a weight. The bytes of a tied one count for only one of its layers."""
    weighted = (layer for layer in conversion.layers if layer.weight_bytes or layer.tied_to)
    return [layer.fqn for layer in weighted if is_float(layer.weight_qparams)]


def comparison(before: Conversion, after: Conversion) -> str:
    if after is before:
        return _figures(before.output)
    if _is_flattered(after) and (change := unfitted_change(before, after)):
        added = size(after.weight_bytes - before.weight_bytes, signed=True)
        return f"{change} on inputs that the repairs were not fitted to, {added}"
    old, new, parts = before.output, after.output, figures_changed(before, after)
    if old.quantized_metric is not None and new.quantized_metric is not None and old.float_metric is not None:
        before_after = f"{number(old.quantized_metric)} → {number(new.quantized_metric)}"
        parts.append(f"metric {before_after} (float: {number(old.float_metric)})")
    elif agreement(old) is not None:
        parts.append(f"top-1 agreement {percent(agreement(old))} → {percent(agreement(new))}")
    if old.perplexity and new.perplexity and old.float_perplexity and _have_the_same_text(old, new):
        before_after = f"{number(old.perplexity)} → {number(new.perplexity)}"
        parts.append(f"perplexity {before_after} (float: {number(old.float_perplexity)})")
    return ", ".join(parts)


def _figures(output: Output) -> str:
    """Of a model that has no edit."""
    parts = [f"output {decibels(output.sqnr_db)}"]
    if output.loss == "kl" and output.kl_divergence is not None:
        parts.insert(0, f"KL {number(output.kl_divergence)}")
    if output.quantized_metric is not None and output.float_metric is not None:
        parts.append(f"metric {number(output.quantized_metric)} (float: {number(output.float_metric)})")
    elif agreement(output) is not None:
        parts.append(f"top-1 agreement {percent(agreement(output))}")
    return f"{', '.join(parts)} with no edit"


def _have_the_same_text(old: Output, new: Output) -> bool:
    """Under `generate`, each model is judged on the text that it wrote."""
    return math.isclose(old.float_perplexity or 0.0, new.float_perplexity or 0.0, rel_tol=_SAME_PERPLEXITY)


def _is_flattered(conversion: Conversion) -> bool:
    """Whether the headline counts inputs that a repair was fitted to."""
    unfitted, headline_db = sqnr_interval(held_back(conversion)), conversion.output.sqnr_db
    is_fitted = any(each.is_fitted for each in conversion.samples)
    return bool(is_fitted and unfitted and headline_db and abs(unfitted.value - headline_db) > _SAME_DB)


def details(outcome: Outcome, goal: Goal, runs: Sequence[Conversion], unedited: Conversion) -> Iterator[str]:
    """The sentences that follow the comparison. `runs` start after the edits for earlier models."""
    if is_all_float(unedited):
        yield "Your script quantizes no layer of this model. `qdqlint check` says why."
    yield from _parts(unedited.output, outcome.conversion.output)
    yield from _certainty(outcome.conversion, goal, runs)
    if noise := unedited.noise_that_bounds(outcome.conversion.output):
        yield noise.explanation(outcome.conversion.output.loss)
    yield _size(unedited, outcome.conversion)
    yield _float(outcome, unedited)


def unnamed_changes(outcome: Outcome, start: Conversion) -> Iterator[str]:
    fix = outcome.fix
    if fix.layers and not fix.everywhere and (others := others_changed(fix, start, outcome.conversion)):
        yield f"These rules also change {listed(others, _MOST_NAMES)}."


def doubts(outcomes: Outcomes) -> Iterator[str]:
    """Why a trial that looked better was not taken."""
    if doubted := outcomes.doubted():
        edit = config_phrase(doubted.fix, outcomes.start)
        yield f"Not taken, since on these inputs its gain may be chance: {edit}."
    if costly := outcomes.too_costly():
        gain = judged_change(outcomes.start, costly.conversion)
        edit = config_phrase(costly.fix, outcomes.start)
        yield f"Not taken without a target, since {gain} is not worth its cost in speed or length: {edit}."
    typical = max(outcomes, key=outcomes.typical_db)
    if outcomes.best() is outcomes[0] and (outliers := outcomes.outliers(typical)):
        edit, helped = config_phrase(typical.fix, outcomes.start), f"{outliers.improved} of {outliers.inputs}"
        yield f"Not taken, since a few inputs outweigh it, though it helps {helped}: {edit}."


def target_flag(loss: Loss, kl: float, sqnr_db: float) -> str:
    return f"--target-kl {kl:.2g}" if loss == "kl" else f"--target-sqnr {sqnr_db:g}"


def slower_plans(quality_db: float, loss: Loss) -> str:
    return (
        "Slower plans of this size, with float or dynamic layers, are estimated to be clearly better. "
        f"Add `{target_flag(loss, noise_ratio(quality_db), round(quality_db))}` to ask for one."
    )


def _parts(before: Output, after: Output) -> Iterator[str]:
    """The total hardly shows an output of small values, or a part that is lost or is back."""
    if name := after.hidden_part:
        old = before.parts.get(name) if before is not after else None
        earlier = f"{decibels(old.sqnr_db).removesuffix(' dB')} → " if old else ""
        yield f"The worst output is {name}: {earlier}{decibels(after.parts[name].sqnr_db)}."
    if after.wiped:
        yield f"Wiped out: {listed(list(map(slices, after.wiped)), 2)}. `qdqlint check` says by which layer."
    elif before.wiped and after.has_a_good_total:
        yield f"The edit restores {listed(list(map(slices, before.wiped)), 2)}."


def _certainty(result: Conversion, goal: Goal, runs: Sequence[Conversion]) -> Iterator[str]:
    verdict = verdict_of(result)
    if not verdict:
        yield f"{_why_none_is_held_back(result)}, so the plan was judged on the inputs that it was chosen on."
    else:
        figures: list[tuple[str, Interval | None, Callable[[float], str], float | None]] = [
            ("KL ", verdict.kl_divergence, number, goal.kl),
            ("output ", verdict.sqnr_db, decibels, goal.sqnr_db),
            ("top-1 agreement ", verdict.agreement, percent, None if goal.has_own_metric else goal.metric),
        ]
        texts = ", ".join(name + _bounded(found, show) for name, found, show, _ in figures if found)
        intervals = ", with 95% intervals" * (verdict.inputs > 1)
        yield f"On {counted(verdict.inputs, 'input')} that the plan was not chosen on{intervals}: {texts}."
        close = [
            f"{name}{show(target)}" for name, x, show, target in figures if x and target and x.holds(target)
        ]
        if close:
            yield f"That is too few inputs to tell the result from the target of {listed(close)}."
    if goal.has_too_few_predictions(result):
        expected = percent(goal.expected_agreement(result, runs))
        smooth = "KL" if result.output.loss == "kl" else "SQNR"
        yield f"The search steered by {smooth}, which puts the agreement at about {expected} (an estimate)."
    elif goal.metric is not None and goal.has_own_metric:
        yield "Your metric chooses its own inputs, so it has no interval."


def _bounded(interval: Interval, show: Callable[[float], str]) -> str:
    if interval.low is None or interval.high is None:
        return show(interval.value)
    return f"{show(interval.value)} ({show(interval.low).removesuffix(' dB')} to {show(interval.high)})"


def _size(start: Conversion, result: Conversion) -> str:
    packed, saved = result.weight_bytes, result.inventory.saved_bytes
    before = f"{size(start.weight_bytes)} → " * (result is not start)
    text = f"Size: {before}{size(packed)} packed"
    if bits := average_bits(result, start):
        text += f", {bits:.2f} bits a weight"
    is_larger = saved and saved > _LARGER_AS_SAVED * packed
    return f"{text}; the library saves it as {size(saved)}." if saved and is_larger else f"{text}."


def _float(outcome: Outcome, start: Conversion) -> str:
    result = outcome.conversion
    changes, after = float_changes(outcome.fix, start, result), result.layers_by_name()
    returned = changes.asked + changes.unasked
    kept = [name for name in float_layers(start) if name in after and is_float(after[name].weight_qparams)]
    fused = {name for x in start.layers if x.fqn in after and not after[x.fqn].fusible for name in x.fusible}
    weightless = (x for x in start.layers if x.quantized and not x.weight_bytes and x.module not in fused)
    ops = [layer.op for layer in weightless if not (layer.fqn in after and after[layer.fqn].quantized)]
    names = name_layers(returned, start, _MOST_NAMES)
    parts = [f"{names} ({_shares(returned, start)})"] * bool(returned)
    parts += [f"{counted(len(ops), 'op')} without a weight ({listed(sorted(set(ops)))})"] * bool(ops)
    parts += [f"as before, {name_layers(kept, result, _MOST_KEPT_NAMES)}"] * bool(kept)
    return f"Left in float: {'; '.join(parts) or 'no layer'}."


def _shares(names: Sequence[str], conversion: Conversion) -> str:
    """An early convolution has few weights and much of the work, which a size does not show."""
    layers, weights = conversion.layers_by_name(), weight_share(names, conversion)
    compute = sum(layers[name].macs for name in names) / (sum(x.macs for x in conversion.layers) or 1)
    is_notable = compute > weights + _NOTABLE_COMPUTE
    return f"{percent(weights)} of the weights" + f", {percent(compute)} of the compute" * is_notable


def _why_none_is_held_back(result: Conversion) -> str:
    if result.samples and all(each.is_fitted for each in result.samples):
        return "The repairs were fitted to every input"
    return "The script has one batch" if result.inputs.batches == 1 else "No input could be held back"


def repairs(best: Outcome, outcomes: Sequence[Outcome], goal: Goal) -> Iterator[str]:
    """What the repairs gained and cost, or why there are none."""
    start, result = outcomes[0].conversion, best.conversion
    if best.fix.repairs:
        formats = replace(best.fix, repairs=())
        plain = next((each.conversion for each in outcomes if each.fix == formats), None)
        if (applied_s := result.repairs.applied_s) is not None:
            yield f"The repairs add {applied_s:.1f} s to the script."
        if is_fitted_by_the_library(best.fix, result):
            yield "These figures count the library's calibration data, so expect less on other inputs."
        elif best.fix.repairs != (EQUALIZE,):
            yield "The repairs are fitted to the script's inputs, so expect less on inputs unlike those."
        if plain and plain is not start and (gain := unfitted_change(plain, result)):
            yield f"Beyond the formats, they give {gain} on inputs that they were not fitted to."
    if start.repairs.limit and goal.allows_repairs:
        which = "Other" if start.repairs.possible else "The"
        yield f"{which} repairs were left out, since {start.repairs.limit}."


def delegation(baseline: Report, result: Report, index: int) -> list[str]:
    """How much of the model its backend takes."""
    lines = []
    for old, new in zip(baseline.lowerings, result.lowerings, strict=False):
        if old.run == index and old.delegation and new.delegation:
            then, now = (
                f"{x.delegated} of {x.delegated + x.not_delegated}" for x in (old.delegation, new.delegation)
            )
            lines.append(
                f"{new.name} delegates {now} ops, " + ("as before." if then == now else f"and took {then}.")
            )
    conversion = result.conversions[index]
    if not any(each.dialect == "xnnpack" for each in conversion.overrides):
        return lines or ["Delegation was not measured, since the script lowers no model."]
    if not lines:
        refused = [layer.fqn for layer, _ in limits_of(conversion)]
        known = f"it cannot lower {listed(refused)}" if refused else "it has kernels for all these formats"
        lines.append(f"Delegation was not measured, since the script does not lower to XNNPACK; {known}.")
    if any(layer.weight_qparams and 4 < layer.weight_qparams.bits < 8 for layer in conversion.layers):
        lines.append(
            "XNNPACK keeps a weight of 5 to 7 bits in a byte, so its program is as large as with int8."
        )
    return lines
