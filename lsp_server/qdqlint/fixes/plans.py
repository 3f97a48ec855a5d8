"""Connects the planner to the user's library: what it can express, and a plan as a fix."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from qdqlint.fixes.dialects.registry import dialect_of
from qdqlint.planner.moves import (
    Freedom,
    Library,
    ends_static_activations,
    is_float,
    quantized_weights,
    weight_count,
)
from qdqlint.planner.plan import Plan
from qdqlint.planner.planner import Planner
from qdqlint.report import Conversion, Report
from qdqlint.report.output import Loss
from qdqlint.rules.fix_types import SetConfig


def planner_for(report: Report, index: int, loss: Loss, freedom: Freedom | None = None) -> Planner:
    conversion = report.conversions[index]
    dialect = dialect_of(conversion)
    is_lowered = any(each.run == index and each.backend == "XNNPACK" for each in report.lowerings)
    library = Library(
        lambda key: not dialect or dialect.is_whole_config(key, conversion),
        is_lowered or any(each.dialect == "xnnpack" for each in conversion.overrides),
        spares_unfit_layers=conversion.flow != "fx",
    )
    return Planner(conversion, loss, library, freedom or Freedom())


def fix_of(plan: Plan, index: int) -> SetConfig:
    return SetConfig(index, plan.exceptions, plan.default, repairs=plan.repairs)


def laid_over(base: SetConfig, plan: Plan, conversion: Conversion) -> SetConfig:
    """Without the exceptions of `base` that the plan's default makes needless."""
    followers = conversion.followers()
    needless = {layer.fqn for layer in followers if base.layers.get(layer.fqn) == plan.default}
    defaults = (found for layer in followers for key in plan.default if (found := layer.candidate(key)))
    if any(map(ends_static_activations, defaults)):  # That leaves an op without a weight in float.
        needless |= {layer.fqn for layer in followers if not layer.weight_qparams}
    base = replace(base, layers={name: x for name, x in base.layers.items() if name not in needless})
    return base.then(fix_of(plan, base.conversion_index))


def weight_share(names: Iterable[str], conversion: Conversion) -> float:
    """The part of the quantized weights that these layers hold."""
    layers = conversion.layers_by_name()
    return sum(weight_count(layers[name]) for name in names) / quantized_weights(conversion)


@dataclass(frozen=True)
class FloatChanges:
    """The layers with a weight that a fix has moved into float, or out of it."""

    asked: list[str]
    unasked: list[str]
    quantized: list[str]
    """They were in float, and the fix does not name them."""


def float_changes(fix: SetConfig, before: Conversion, after: Conversion) -> FloatChanges:
    new, changes = after.layers_by_name(), FloatChanges([], [], [])
    for layer in (each for each in before.layers if each.weight_bytes):
        was_float = is_float(layer.weight_qparams)
        if was_float == (layer.fqn not in new or is_float(new[layer.fqn].weight_qparams)):
            continue
        if was_float:
            changes.quantized.extend([layer.fqn] * (layer.fqn not in fix.layers))
            continue
        candidates = filter(None, map(layer.candidate, (*fix.everywhere, *fix.layers.get(layer.fqn, ()))))
        is_asked = any(is_float(candidate.weight) for candidate in candidates)
        (changes.asked if is_asked else changes.unasked).append(layer.fqn)
    return changes
