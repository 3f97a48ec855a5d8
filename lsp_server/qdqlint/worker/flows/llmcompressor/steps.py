"""What a fix has to know of a recipe: its modifiers as the library resolved them, and whether GPTQ fits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qdqlint.report import Layer, Location, Override
from qdqlint.report.recipe import RecipeGroup, RecipeStep
from qdqlint.report.repairs import GPTQ, Repairs
from qdqlint.worker.flows.llmcompressor.candidates import group_of, spelled

_NO_DATASET = "GPTQ needs calibration data; give `oneshot` a `dataset`"


def step_of(modifier: Any, location: Location | None) -> RecipeStep:
    schemes, given = modifier.resolved_config.config_groups, modifier.scheme
    names = [given] if isinstance(given, str) else list(given or schemes)
    groups = (
        RecipeGroup(name, tuple(scheme.targets), spelled(group_of(scheme)))
        for name, scheme in zip(names, schemes.values(), strict=True)
    )
    return RecipeStep(
        type(modifier).__name__,
        location,
        "preset" if isinstance(given, str) else "presets" if given else "groups",
        tuple(groups),
        tuple(modifier.ignore),
    )


def own_repairs(
    layers: Sequence[Layer], overrides: Sequence[Override], steps: Sequence[RecipeStep], has_dataset: bool
) -> Repairs:
    """GPTQ can take the place of a modifier that rounds each weight to the nearest value."""
    plain = {step.location for step in steps if step.kind == "QuantizationModifier"}
    taken = {name for each in overrides if each.used in plain for name in each.taken}
    if not any(x.weight_qparams and x.op != "embedding" and x.fqn in taken for x in layers):
        return Repairs()
    return Repairs(possible=(GPTQ,)) if has_dataset else Repairs(limit=_NO_DATASET)
