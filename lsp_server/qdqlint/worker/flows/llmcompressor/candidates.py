"""Other schemes for a layer, each one step away from its own, and rounded by the library itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from compressed_tensors.quantization import QuantizationScheme, fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor, nn

from qdqlint.report import Layer, QParams
from qdqlint.report.layer import CUSTOM
from qdqlint.worker.flows.in_place.candidates import WeightCandidate
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.llmcompressor.modules import (
    has_online_transform,
    qparams_of,
    scheme_of,
    with_inputs,
)
from qdqlint.worker.flows.recipes import GROUP_SIZE

Group = dict[str, dict[str, Any]]
"""A config group without its targets, as a recipe spells it."""

_TENSORS = ("weights", "input_activations", "output_activations")
_ALWAYS_SPELLED = ("num_bits", "type", "strategy", "symmetric")
_LIBRARY_DEFAULTS = {"observer": ("memoryless_minmax", "minmax"), "actorder": ("static", "weight")}
_MIN_MAX = ("tensor", "channel", "group")
"""The strategies whose scales `_rounded` finds."""


def group_of(scheme: Any) -> Group:
    return {name: _spelled(args) for name in _TENSORS if (args := getattr(scheme, name))}


def _spelled(args: Any) -> dict[str, Any]:
    """Without what the library fills in by itself."""
    fields = args.model_dump(mode="json", exclude={"zp_dtype"})
    return {
        name: value
        for name, value in fields.items()
        if name in _ALWAYS_SPELLED or (value and value not in _LIBRARY_DEFAULTS.get(name, ()))
    }


_PRESETS = {name: group_of(preset_name_to_scheme(name, [])) for name in PRESET_SCHEMES}


def spelled(group: Group) -> str:
    """A literal for the dialect, with the name of the preset that it equals."""
    preset = next((name for name, each in _PRESETS.items() if each == group), None)
    return repr({**group, "preset": preset} if preset else group)


def _with_weights(own: Group, bits: int, size: int | None, symmetric: bool, kind: str = "int") -> Group:
    blocks = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    kept = {name: x for name, x in own.get("weights", {}).items() if name.startswith("observer")}
    return {**own, "weights": {"num_bits": bits, "type": kind, **blocks, "symmetric": symmetric, **kept}}


def spelling_of(pair: LayerPair, weight: QParams) -> str | None:
    """Integer weights go with float inputs or with integer ones."""
    own = group_of(scheme_of(pair.counterpart))
    if own.get("input_activations", {}).get("type") == "float" and own["weights"]["type"] == "float":
        return None
    bits = int(weight.dtype.removeprefix("int"))
    return spelled(_with_weights(own, bits, weight.group_size, bool(weight.symmetric)))


def _choices(own: Group, fan_in: int) -> Iterator[tuple[str, str, Group]]:
    weights, inputs = own["weights"], own.get("input_activations")
    bits, kind, size, symmetric = map(weights.get, ("num_bits", "type", "group_size", "symmetric"))
    assert bits
    assert kind
    dtype, has_float_inputs = f"{kind}{bits}", bool(inputs and inputs["type"] == "float")
    if weights["strategy"] == "tensor":
        yield "per-channel", f"{dtype} per-channel", _with_weights(own, bits, None, bool(symmetric), kind)
    if inputs:
        yield "weight-only", f"{dtype} weight-only", {"weights": weights}
    if inputs and inputs["strategy"] == "tensor":
        by_token = {x: inputs[x] for x in _ALWAYS_SPELLED} | {"strategy": "token", "dynamic": True}
        yield "dynamic", f"{dtype} dynamic per-token", {**own, "input_activations": by_token}
    if bits < 8 and not has_float_inputs:
        yield "int8", "int8 weights", _with_weights(own, 8, None, True)
    if kind == "int" and fan_in % GROUP_SIZE == 0 and (size or fan_in) > GROUP_SIZE:
        grouped = _with_weights(own, bits, GROUP_SIZE, bool(symmetric))
        yield f"{dtype}-groups", f"{dtype} in groups of {GROUP_SIZE}", grouped
    if kind == "int" and symmetric and bits < 8:
        yield "asymmetric-weights", f"asymmetric {dtype} weights", _with_weights(own, bits, size, False)


def candidates_for(
    pair: LayerPair, layers: Sequence[Layer], custom: Mapping[str, Any]
) -> Iterator[WeightCandidate]:
    scheme = scheme_of(pair.counterpart)
    if not (scheme and scheme.weights) or scheme.output_activations or has_online_transform(pair.counterpart):
        return
    choices = list(_choices(group_of(scheme), pair.reference.get_parameter("weight").shape[1]))
    for name, given in custom.items():
        own = preset_name_to_scheme(given, []) if isinstance(given, str) else given
        choices.append((CUSTOM + name, name, group_of(own)))
    for key, name, group in choices:
        other = QuantizationScheme(targets=[], **group)
        if other.weights and other.weights.strategy in _MIN_MAX and not other.weights.scale_dtype:
            by_rows = other.weights.strategy != "tensor"
            yield WeightCandidate(
                key, name, partial(_rounded, pair.counterpart, other), spelled(group), by_rows
            )


def _rounded(module: nn.Module, scheme: Any, weight: Tensor) -> Quantization:
    args = scheme.weights
    width = args.group_size if args.strategy == "group" else weight.shape[1]
    blocks = weight.reshape(1, -1) if args.strategy == "tensor" else weight.unflatten(1, (-1, width))
    scale, zero_point = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args)
    return with_inputs(
        module,
        scheme.input_activations,
        weight=qparams_of(args, scale, zero_point),
        dequantized=partial(fake_quantize, weight, scale, zero_point, args),
    )
