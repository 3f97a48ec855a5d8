"""Describes compressed-tensors and llm-compressor to the in-place adapter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from compressed_tensors.utils import InternalModule, patch_attr
from torch import Tensor, nn

from qdqlint.report import Conversion
from qdqlint.report.repairs import GPTQ, Repairs
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place import calibration
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import PlacedOverride, QuantizeCall
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.transposed import is_transposed
from qdqlint.worker.flows.llmcompressor import modules
from qdqlint.worker.flows.llmcompressor.candidates import candidates_for, spelling_of
from qdqlint.worker.flows.llmcompressor.recipe import RecipeCall

_CONV1D = 'it is a Conv1D, which the target "Linear" does not select, and llm-compressor cannot quantize'
_NO_DATASET = "GPTQ needs calibration data; give `oneshot` a `dataset`"
_PRUNED = "{} is pruned, and llm-compressor's GPTQ would fill in its zeros"
_PRUNED_SHARE = 0.05
_SAMPLED_ROWS = 256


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

    def why_unselected(
        self, pair: LayerPair, pairs: Sequence[LayerPair], overrides: Sequence[PlacedOverride]
    ) -> str | None:
        is_for_linears = any(each.entry.scope == "global" for each in overrides)
        return _CONV1D if is_for_linears and is_transposed(pair.reference) else None

    def amend(self, conversion: Conversion, calls: Sequence[QuantizeCall], batches: BatchStore) -> Conversion:
        recipes = cast(Sequence[RecipeCall], calls)
        steps, is_fed = tuple(x for call in recipes for x in call.steps), any(x.is_fed for x in recipes)
        return replace(
            conversion,
            config=conversion.config and replace(conversion.config, used=conversion.location, steps=steps),
            calibration=calibration.described(conversion.layers, batches, is_fed, is_fed),
        )

    def own_repairs(
        self, conversion: Conversion, calls: Sequence[QuantizeCall], pairs: Sequence[LayerPair]
    ) -> Repairs:
        """GPTQ can take the place of a modifier that rounds each weight to the nearest value."""
        recipes = cast(Sequence[RecipeCall], calls)
        plain = {x.location for call in recipes for x in call.steps if x.kind == "QuantizationModifier"}
        taken = {name for each in conversion.overrides if each.used in plain for name in each.taken}
        chosen = (x for x in pairs if x.layer.op != "embedding" and x.layer.fqn in taken)
        rounded = {x.layer.fqn: x.weight for x in chosen if x.weight}
        if not rounded:
            return Repairs()
        if pruned := next((name for name, weight in rounded.items() if _is_pruned(weight.value())), None):
            return Repairs(limit=_PRUNED.format(pruned))
        has_data = all(x.has_dataset for x in recipes)
        return Repairs(possible=(GPTQ,)) if has_data else Repairs(limit=_NO_DATASET)


def _is_pruned(weight: Tensor) -> bool:
    """Its first rows tell, since only a pattern within a row matters to GPTQ."""
    return bool((weight[:_SAMPLED_ROWS] == 0).float().mean() > _PRUNED_SHARE)
