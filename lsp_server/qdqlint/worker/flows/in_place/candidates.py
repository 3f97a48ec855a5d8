"""Runs a library's candidates as shadows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qdqlint.report import Candidate, QParams
from qdqlint.report.layer import FLOAT
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.model_pair import Call, Shadow, Shadows
from qdqlint.worker.flows.in_place.formats import Spell, ladders_of
from qdqlint.worker.flows.in_place.layers import Quantization, matrices
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.spill import loaded
from qdqlint.worker.flows.in_place.transposed import flipped_for

_BLOCK_VALUES = 1 << 21


@dataclass(frozen=True)
class WeightCandidate:
    """Another config for a layer, as a function from its float `weight` to how that would be quantized."""

    key: str
    name: str
    quantize: Callable[[Tensor], Quantization]
    """It gets a linear weight as `nn.Linear` holds it, and must not write into it."""
    spelling: str | None = None
    """The config as an expression, for the dialect."""
    by_rows: bool = False
    """Whether it treats each row by itself, so that a large weight can be given to it in blocks."""
    parameters: tuple[str, ...] = ()
    """The bare weights that it is for, in place of `weight`."""
    setup: str | None = None
    is_global: bool = False
    """These two are as in `Candidate`."""


def build_shadows(
    pairs: Sequence[LayerPair],
    candidates: Callable[..., Iterable[WeightCandidate]],
    spell: Spell,
    narrow_range: bool,
    custom: dict[str, Any],
) -> Shadows:
    """A quantized layer gets the library's `candidates`, and that of staying in float."""
    shadows, layers = Shadows(ladders=ladders_of(pairs, spell, narrow_range)), [pair.layer for pair in pairs]
    for index, pair in enumerate(pairs):
        found: list[Shadow] = [
            (_BareWeightsShadow if each.parameters else _WeightShadow)(pair, each)
            for each in candidates(pair, layers, custom)
        ]
        if pair.layer.quantized:
            found.append(_FloatShadow(pair))
        if found:
            shadows.by_layer[index] = found
    return shadows


def in_blocks(like: Tensor, part: Callable[[slice], Tensor], by_rows: bool) -> Tensor:
    """Makes a matrix from blocks of rows: libraries copy what they work on, and a vocabulary is large."""
    if not by_rows or (rows := max(1, _BLOCK_VALUES // max(1, like.shape[1]))) >= len(like):
        return part(slice(None))
    whole = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    for first in range(0, len(like), rows):
        block = slice(first, min(first + rows, len(like)))
        whole[block] = part(block)
    return whole


class _FloatShadow:
    def __init__(self, pair: LayerPair) -> None:
        size = sum(stored_bytes(each, None, 0) for each in matrices(pair.reference).values())
        self.candidate = Candidate(FLOAT, "float", 0.0, changes_activations=True, weight_bytes=size)

    def run(self, call: Call) -> Tensor:
        return call.output


class _WeightShadow:
    """Quantizes the weight anew for each call: keeping every candidate's would take too much memory."""

    def __init__(self, pair: LayerPair, source: WeightCandidate) -> None:
        self._pair = pair
        self._source = source
        written: Any = {"spelling": source.spelling, "parameters": source.parameters, "setup": source.setup}
        self.candidate = Candidate(source.key, source.name, 0.0, **written, is_global=source.is_global)

    def run(self, call: Call) -> Tensor:
        reference = self._pair.reference
        value = flipped_for(reference, reference.get_parameter("weight"))
        qparams: list[QParams] = []
        found = Quantization()

        def part(rows: slice) -> Tensor:
            nonlocal found
            found = self._source.quantize(loaded(value[rows]))
            assert found.weight
            assert found.dequantized
            qparams.append(found.weight)
            return found.dequantized()

        weight = flipped_for(reference, in_blocks(value, part, self._source.by_rows))
        now = [each.label for each in self._pair.layer.input_qparams]
        self.candidate = dataclasses.replace(
            self.candidate,
            weight=_merged(qparams),
            activation=found.input,
            changes_activations=now != ([found.input.label] if found.input else []),
            weight_bytes=stored_bytes(value, qparams[0], found.channel_dim),
        )
        assert call.rerun
        inputs = map(found.quantize_input, call.inputs) if found.quantize_input else call.inputs
        return call.rerun(list(inputs), weight)


class _BareWeightsShadow(_WeightShadow):
    """Runs the float module with all its bare weights rounded."""

    def run(self, call: Call) -> Tensor:
        parameters: dict[str, Any] = self._pair.reference._parameters
        values = {name: parameters[name] for name in self._source.parameters}
        found = {name: self._source.quantize(loaded(value)) for name, value in values.items()}
        size = sum(stored_bytes(values[name], each.weight, each.channel_dim) for name, each in found.items())
        first = next(iter(found.values()))
        self.candidate = dataclasses.replace(self.candidate, weight=first.weight, weight_bytes=size)
        assert call.rerun
        try:
            parameters.update({name: each.dequantized() for name, each in found.items() if each.dequantized})
            return call.rerun(call.inputs, None)
        finally:
            parameters.update(values)


def _merged(blocks: Sequence[QParams]) -> QParams:
    """The qparams of a whole weight, from those of its blocks of rows."""
    first = blocks[0]
    if first.scale is None:
        return first
    return dataclasses.replace(
        first,
        symmetric=all(each.symmetric for each in blocks),
        scale=max(each.scale or 0.0 for each in blocks),
        scale_min=min(each.scale_min or 0.0 for each in blocks),
        zero_point=first.zero_point if all(each.zero_point == first.zero_point for each in blocks) else None,
    )
