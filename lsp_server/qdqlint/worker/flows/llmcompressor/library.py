"""Describes compressed-tensors and llm-compressor to the in-place adapter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from compressed_tensors.utils import InternalModule, patch_attr
from torch import nn

from qdqlint.report import Calibration, Conversion
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import QuantizeCall
from qdqlint.worker.flows.llmcompressor import modules
from qdqlint.worker.flows.llmcompressor.candidates import candidates_for, spelling_of
from qdqlint.worker.flows.llmcompressor.recipe import RecipeCall, Rule
from qdqlint.worker.flows.llmcompressor.steps import own_repairs


class LlmCompressor(InPlaceLibrary):
    """A layer keeps a float weight and gets a scheme, by which its `forward` rounds in every call."""

    flow = "llmcompressor"
    function = "oneshot"
    includes_children = True
    candidates = staticmethod(candidates_for)
    spelling = staticmethod(spelling_of)
    runnable = staticmethod(modules.unpacked)
    as_saved = staticmethod(modules.as_saved)

    def recognizes(self, module: nn.Module) -> bool:
        return modules.scheme_of(module) is not None

    def quantization(self, reference: nn.Module, counterpart: nn.Module) -> Quantization | None:
        return modules.quantization_of(counterpart)

    def is_leaf(self, reference: nn.Module) -> bool:
        is_layer = isinstance(reference, nn.Linear) or super().is_leaf(reference)
        return is_layer and not isinstance(reference, InternalModule)

    def run_alone(self, counterpart: nn.Module, arguments: Batch) -> Any:
        with patch_attr(counterpart, "_forward_pre_hooks", {}):  # The arguments are rotated already.
            return super().run_alone(counterpart, arguments)

    def amend(self, conversion: Conversion, calls: Sequence[QuantizeCall], batches: BatchStore) -> Conversion:
        recipes = cast(Sequence[RecipeCall], calls)
        rules = cast(list[Rule], [rule for call in calls for rule in call.overrides])
        overrides = tuple(rule.amended(x) for rule, x in zip(rules, conversion.overrides, strict=True))
        steps = tuple(step for call in recipes for step in call.steps)
        return replace(
            conversion,
            overrides=overrides,
            repairs=own_repairs(conversion.layers, overrides, steps, all(x.has_dataset for x in recipes)),
            config=conversion.config and replace(conversion.config, used=conversion.location, steps=steps),
            calibration=_calibration(conversion, recipes, batches),
            notes=(*(note for call in recipes for note in call.notes), *conversion.notes),
        )


def _calibration(
    conversion: Conversion, calls: Sequence[RecipeCall], batches: BatchStore
) -> Calibration | None:
    static = tuple(x.fqn for x in conversion.layers if any(not each.dynamic for each in x.input_qparams))
    is_calibrated = any(call.is_calibrated for call in calls)
    if static and not is_calibrated:
        return Calibration(observers=len(static), fault="no data", affected=static)
    if not batches.count:
        return None
    observers = sum(layer.quantized for layer in conversion.layers) * is_calibrated
    return Calibration(batches.count, batches.samples, observers, location=batches.fed_at)
