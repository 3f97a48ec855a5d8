"""Chooses repairs by where a plan's loss lies. They are moves for a whole model that cost no bytes."""

from __future__ import annotations

from dataclasses import replace

from qdqlint.planner.moves import ends_static_activations, format_of
from qdqlint.planner.plan import Plan
from qdqlint.report import Conversion, Layer, QParams
from qdqlint.report.figures import sqnr_db
from qdqlint.report.repairs import (
    ACTIVATION_RANGES,
    BIASES,
    EQUALIZE,
    GPTQ,
    REPAIRS,
    ROUNDING,
    SMOOTH,
    WEIGHT_RANGES,
)

REPAIR_DB = 0.7
"""What repairs have to gain, for their file and for the time that they add to the script."""
_MATTERS = 0.15
_OF_WEIGHTS = {EQUALIZE: 0.9, WEIGHT_RANGES: 0.85, ROUNDING: 0.3, BIASES: 0.9, GPTQ: 0.5}
_OF_ACTIVATIONS = {SMOOTH: 0.7, ACTIVATION_RANGES: 0.6}
"""The part of that loss which each repair leaves, as a first guess that trials replace."""
_TIGHT_RANGES_DB = 20.0
"""Ranges that are fitted closely clip on inputs unlike calibration's, which held-back inputs may not show.

So activations are repaired only where they alone take the output under this.
"""
_CAUSED_BY_UNEVEN_CHANNELS = 8.0
_EQUALIZED = 0.5


class RepairChooser:
    """Knows how one conversion's loss divides between weights and static activations."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        parts = [
            (x, (layer.impact or 0.0) * x.impact_share) for layer in conversion.layers for x in layer.evidence
        ]
        self._layers = conversion.layers_by_name()
        self._activations = sum(map(_loss_in_activations, conversion.layers))
        self._possible = set(conversion.repairs.possible) - set(conversion.repairs.applied)
        if (conversion.output.sqnr_db or 0.0) + sqnr_db(1, self._activations) > _TIGHT_RANGES_DB:
            self._possible -= _OF_ACTIVATIONS.keys()
        self._with_wrong_kernels = [layer for layer in conversion.layers if layer.has_wrong_kernel]
        uneven = (x for x, part in parts if x.role == "weight" and part > _MATTERS / 10)
        self._has_uneven_weights = any(each.channel_ratio > _CAUSED_BY_UNEVEN_CHANNELS for each in uneven)

    def variants(self, plan: Plan) -> list[Plan]:
        """The plan with each set of repairs that is worth a trial."""
        if sum(x.impact or 0.0 for x in self._with_wrong_kernels if x.fqn not in plan.exceptions) > _MATTERS:
            return []
        weights, activations = self._losses(plan)
        for_weights = self._possible.intersection([*_OF_WEIGHTS] if weights > _MATTERS else [])
        for_activations = self._possible.intersection([*_OF_ACTIVATIONS] if activations > _MATTERS else [])
        if not self._is_static(plan):
            for_activations.discard(ACTIVATION_RANGES)
        if not self._has_per_tensor_weights(plan):
            for_weights.discard(EQUALIZE)
        halves = (for_weights, for_activations) if weights > activations else (for_activations, for_weights)
        sets = for_weights | for_activations, *halves, for_weights & {ROUNDING}
        applied = self._conversion.repairs.applied
        chosen = dict.fromkeys(
            tuple(x for x in REPAIRS if x in each or x in applied) for each in sets if each
        )
        return [replace(plan, repairs=keys, penalty_db=plan.penalty_db + REPAIR_DB) for keys in chosen]

    def gain_db(self, plan: Plan) -> float:
        weights, activations = self._losses(plan)
        for key in self._possible.intersection(plan.repairs):
            is_the_cure = key == EQUALIZE and self._has_uneven_weights
            weights *= _EQUALIZED if is_the_cure else _OF_WEIGHTS.get(key, 1.0)
            activations *= _OF_ACTIVATIONS.get(key, 1.0)
        kept = self._of_other_steps(plan)
        return sqnr_db(1, kept + (1 - kept) * (weights + activations))

    def _of_other_steps(self, plan: Plan) -> float:
        """The part of what the plan leaves that comes from other conversions of the model."""
        return min(1.0, sum(x.impact or 0.0 for x in self._conversion.layers if x.quantized_in) / plan.loss)

    def _losses(self, plan: Plan) -> tuple[float, float]:
        """As parts of what the plan leaves. Only float and dynamic exceptions end the loss in activations."""
        excepted = ((self._layers[name], keys[0]) for name, keys in plan.exceptions.items())
        ended = (layer for layer, key in excepted if _ends_static(layer, key))
        kept = max(0.0, self._activations - sum(map(_loss_in_activations, ended)))
        activations = kept / plan.loss if self._keeps_activations(plan) else 0.5
        # Estimates are too coarse to tell that a plan leaves the weights no loss at all.
        activations = min(activations, max(self._activations, 1 - 2 * _MATTERS))
        return 1 - activations, activations

    def _keeps_activations(self, plan: Plan) -> bool:
        return not any(_ends_static(layer, key) for layer in self._conversion.layers for key in plan.default)

    def _has_per_tensor_weights(self, plan: Plan) -> bool:
        def weight_of(layer: Layer) -> QParams | None:
            """An observer's candidate has the present weight, but keeps that of an earlier key."""
            keys, now = (*plan.default, *plan.exceptions.get(layer.fqn, ())), layer.weight_qparams
            found = filter(None, map(layer.candidate, reversed(keys)))
            return next((each.weight for each in found if format_of(each.weight) != format_of(now)), now)

        weights = filter(None, map(weight_of, self._conversion.layers))
        return any(each.granularity == "per-tensor" for each in weights)

    def _is_static(self, plan: Plan) -> bool:
        inputs = (each for layer in self._conversion.layers for each in layer.input_qparams)
        return self._keeps_activations(plan) and any(not each.dynamic for each in inputs)


def _ends_static(layer: Layer, key: str) -> bool:
    return (found := layer.candidate(key)) is not None and ends_static_activations(found)


def _loss_in_activations(layer: Layer) -> float:
    return (layer.impact or 0.0) * sum(x.impact_share for x in layer.evidence if x.role != "weight")


def without_repairs(plan: Plan) -> Plan:
    return replace(plan, repairs=(), penalty_db=plan.penalty_db - REPAIR_DB * bool(plan.repairs))
