"""Describes bitsandbytes to the in-place adapter."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qdqlint.report import Layer
from qdqlint.report.layer import COMPUTE_DTYPE
from qdqlint.worker.flows.bitsandbytes.formats import INT8, Format, format_of, stored_weight
from qdqlint.worker.flows.bitsandbytes.modules import is_quantized, register_stand_ins
from qdqlint.worker.flows.in_place.bare_weights import bare_weights
from qdqlint.worker.flows.in_place.candidates import WeightCandidate
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import PlacedOverride
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.shared_copies import shared_copy
from qdqlint.worker.flows.in_place.weight_shares import notable_share

_NOT_REPLACED = "transformers replaces only nn.Linear itself, and {} holds {:.0%} of the model's weights"
_THRESHOLD = 6.0
"""That of the LLM.int8() paper, and the default of transformers."""


class Bitsandbytes(InPlaceLibrary):
    """Its layers take the place of the float ones, and pack their weights as they reach a device."""

    flow = "bitsandbytes"
    function = "to"
    why_container = "an entry selects the modules inside only if it matches from the start of their names"

    def recognizes(self, module: nn.Module) -> bool:
        return is_quantized(module)

    def runnable(self, model: nn.Module) -> nn.Module:
        register_stand_ins(sys.modules["bitsandbytes"])  # Outside a run, no hook has done so.
        return shared_copy(model)

    def op(self, reference: nn.Module) -> str:
        return "embedding" if isinstance(reference, nn.Embedding) else super().op(reference)

    def quantization(self, reference: Any, counterpart: nn.Module) -> Quantization | None:
        if not is_quantized(counterpart):
            return None
        dtype = reference.weight.dtype
        found = format_of(counterpart, dtype).described(lambda: stored_weight(counterpart).to(dtype))
        return found.laid_out_like(reference)

    def why_unselected(
        self, pair: LayerPair, pairs: Sequence[LayerPair], overrides: Sequence[PlacedOverride]
    ) -> str | None:
        module, name = pair.reference, pair.layer.module
        is_loaded = any(x.call.dialect == "transformers" and x.relative(name) for x in overrides)
        is_other = bare_weights(module) or (isinstance(module, nn.Linear) and type(module) is not nn.Linear)
        share = notable_share(module, pairs) if is_loaded and is_other else None
        return _NOT_REPLACED.format(type(module).__name__, share) if share else None

    def candidates(
        self, pair: LayerPair, layers: Sequence[Layer], custom: Mapping[str, Any]
    ) -> Iterator[WeightCandidate]:
        if not pair.layer.quantized or not isinstance(pair.reference, nn.Linear):
            return
        weight, has_config = pair.reference.weight, hasattr(pair.counterpart, "source_cls")
        now = format_of(pair.counterpart, weight.dtype)
        present = {each.weight_qparams for each in layers if each.weight_qparams}
        # Float scales gain so little that a fix for FP4 should not bring them back as well.
        keeps_double = all(each.double_quantized for each in present) and any(
            each.dtype == "fp4" for each in present
        )
        for key, name, then, spelling in _choices(now, weight.dtype):
            if key == "nf4" and keeps_double:
                continue
            # The user's own layers cannot change their class, and may need a name for the format they have.
            if (has_config or _has_8_bits(then) == _has_8_bits(now)) and (then != now or len(present) > 1):
                by_rows = _has_8_bits(then)
                yield WeightCandidate(key, name, then.applied, spelling, by_rows, is_global=True)


def _has_8_bits(found: Format) -> bool:
    return found.quant_type == INT8


def _choices(now: Format, dtype: torch.dtype) -> Iterator[tuple[str, str, Format, str]]:
    """Each with its key, its name, and the arguments of `BitsAndBytesConfig` that make it."""
    own_dtype = f"bnb_4bit_compute_dtype={dtype}"
    four_bits, start = (Format("nf4"), f"load_in_4bit=True, {own_dtype}, ") if _has_8_bits(now) else (now, "")
    for key, name, is_double in (("nf4", "NF4", False), ("nf4-double", "double-quantized NF4", True)):
        spelling = f'{start}bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant={is_double}'
        yield (
            key,
            f"{name} weights",
            replace(four_bits, quant_type="nf4", double_quantized=is_double),
            spelling,
        )
    if now.compute_dtype:
        name = f"{str(dtype).removeprefix('torch.')} as the compute dtype"
        yield COMPUTE_DTYPE, name, replace(now, compute_dtype=None), own_dtype
    eight_bits, threshold = Format(INT8, threshold=_THRESHOLD), f"llm_int8_threshold={_THRESHOLD}"
    if not _has_8_bits(now):
        yield "llm-int8", "8 bits (LLM.int8)", eight_bits, f"load_in_8bit=True, {threshold}"
    elif not 0 < (now.threshold or 0) <= _THRESHOLD:
        yield "outlier-threshold", f"an outlier threshold of {_THRESHOLD:g}", eight_bits, threshold
