"""Other torchao configs for a layer, each one step away from its own, and applied by torchao itself."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.report import Candidate, Layer, QParams
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.model_pair import Call, Shadow, Shadows
from qdqlint.worker.flows.modules.pair import Pair
from qdqlint.worker.flows.recipes import GROUP_SIZE
from qdqlint.worker.flows.torchao import tensors
from qdqlint.worker.flows.torchao.spilled import loaded


@dataclass(frozen=True)
class _Config:
    """A config from `torchao.quantization`, whose arguments are each a value and its source text."""

    name: str
    arguments: Mapping[str, tuple[Any, str]] = field(default_factory=dict)

    def build(self) -> Any:
        from torchao import quantization

        return getattr(quantization, self.name)(**{key: value for key, (value, _) in self.arguments.items()})

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={text}' for key, (_, text) in self.arguments.items())})"


def _config(dtype: str, group: int | None, inputs: QParams | None, symmetric: bool = True) -> _Config:
    from torchao.quantization import MappingType, PerAxis, PerGroup

    if dtype.startswith("float8"):
        return _Config("Float8WeightOnlyConfig")
    if dtype == "int8" and symmetric and not group and (not inputs or inputs.symmetric):
        return _Config("Int8DynamicActivationInt8WeightConfig" if inputs else "Int8WeightOnlyConfig")
    prefix = "weight_" if inputs else ""
    blocks = (PerGroup(group), f"PerGroup({group})") if group else (PerAxis(0), "PerAxis(0)")
    arguments = {"weight_dtype": (getattr(torch, dtype), f"torch.{dtype}"), f"{prefix}granularity": blocks}
    if not symmetric:
        arguments[f"{prefix}mapping_type"] = MappingType.ASYMMETRIC, "MappingType.ASYMMETRIC"
    return _Config("Int8DynamicActivationIntxWeightConfig" if inputs else "IntxWeightOnlyConfig", arguments)


def _choices(layer: Layer, fan_in: int) -> Iterator[tuple[str, str, _Config]]:
    weight, inputs = layer.weight_qparams, next(iter(layer.input_qparams), None)
    assert weight
    is_integer, symmetric = weight.quant_min is not None, weight.symmetric is not False
    dtype = weight.dtype if is_integer or weight.dtype.startswith("float8") else "int8"
    if weight.granularity == "per-tensor" and is_integer:
        yield "per-channel", f"{dtype} per-channel", _config(dtype, None, inputs)
    elif weight.granularity == "per-tensor" and not inputs:
        yield "per-channel", f"{dtype} per-channel", _config(dtype, None, None)
    if inputs:
        yield "weight-only", f"{dtype} weight-only", _config(dtype, weight.group_size, None, symmetric)
        if is_integer and (not inputs.dynamic or inputs.granularity == "per-tensor"):
            yield "dynamic", f"{dtype} dynamic per-token", _config(dtype, weight.group_size, inputs)
    if weight.dtype != "int8":
        yield "int8", "int8 weights", _config("int8", None, inputs)
    if not is_integer:
        return
    if fan_in % GROUP_SIZE == 0 and (weight.group_size or fan_in) > GROUP_SIZE:
        name = f"{dtype} in groups of {GROUP_SIZE}"
        yield f"{dtype}-groups", name, _config(dtype, GROUP_SIZE, inputs, symmetric)
    if symmetric and dtype != "int8":
        name = f"asymmetric {dtype} weights"
        yield "asymmetric-weights", name, _config(dtype, weight.group_size, inputs, symmetric=False)


def _like_the_others(layers: Sequence[Layer], fan_in: int) -> _Config:
    """For a layer whose shape its own config refused."""
    model = next((each.weight_qparams for each in layers if each.weight_qparams), None)
    if not model or model.quant_min is None:
        return _config("int8", None, None)
    sizes = range(model.group_size or 0, 7, -1)
    return _config(model.dtype, next((size for size in sizes if fan_in % size == 0), None), None)


def build_shadows(pairs: Sequence[Pair], custom: Mapping[str, Any]) -> Shadows:
    shadows = Shadows()
    layers = [pair.layer for pair in pairs]
    for index, pair in enumerate(pairs):
        layer, module = pair.layer, pair.reference
        found: list[Shadow] = []
        if isinstance(module, nn.Linear | nn.Embedding):
            fan_in = module.weight.shape[1]
            choices = list(_choices(layer, fan_in)) if layer.weight_qparams else []
            if layer.left_in_float and layer.override is not None:
                choices = [("default", "quantized", _like_the_others(layers, fan_in))]
            found += [_Shadow(pair, key, name, each.build(), str(each)) for key, name, each in choices]
            if layer.quantized:
                found += [_Shadow(pair, CUSTOM + name, name, each) for name, each in custom.items()]
        if layer.quantized:
            found.append(_Float(module))
        if found:
            shadows.by_layer[index] = found
    return shadows


class _Float:
    def __init__(self, module: nn.Module) -> None:
        sizes = (stored_bytes(each, None, 0) for each in module.parameters(recurse=False) if each.dim() > 1)
        self.candidate = Candidate(FLOAT, "float", 0.0, changes_activations=True, weight_bytes=sum(sizes))

    def run(self, call: Call) -> Tensor:
        return call.output


class _Shadow:
    """Quantizes the weight anew for each call: keeping every candidate's would take too much memory."""

    def __init__(self, pair: Pair, key: str, name: str, config: Any, spelling: str | None = None) -> None:
        self._pair = pair
        self._config = copy.copy(config)
        if hasattr(config, "set_inductor_config"):
            self._config.set_inductor_config = False  # It would change the script's global settings.
        self._described = Candidate(key, name, 0.0, spelling=spelling)
        self.candidate = self._described

    def run(self, call: Call) -> Tensor:
        assert call.rerun
        value = self._pair.reference.get_parameter("weight")
        is_described = self.candidate is not self._described
        qparams: list[QParams] = []
        stored = value

        def part(rows: slice) -> Tensor:
            nonlocal stored
            stored = self._quantized(loaded(value[rows]))
            if not is_described:
                qparams.append(tensors.weight_qparams(stored))
            return tensors.dequantized(stored)

        # Our own configs, which have a spelling, treat each row by itself. The user's may not.
        blocks = tensors.row_blocks(value) if self._described.spelling else [slice(None)]
        weight = tensors.joined(value, blocks, part)
        if not is_described:
            self.candidate = self._describe(value, tensors.merged(qparams), tensors.input_qparams(stored))
        quantize = tensors.input_quantizer(stored)
        return call.rerun([quantize(each) for each in call.inputs] if quantize else call.inputs, weight)

    def _quantized(self, value: Tensor) -> nn.Parameter:
        from torchao.quantization import quantize_

        holder = nn.Linear(value.shape[1], len(value), bias=False, device="meta")
        holder.weight = nn.Parameter(value, requires_grad=False)
        quantize_(holder, self._config)
        return holder.weight

    def _describe(self, value: Tensor, weight: QParams, inputs: QParams | None) -> Candidate:
        now = [each.label for each in self._pair.layer.input_qparams]
        return dataclasses.replace(
            self._described,
            weight=weight,
            activation=inputs,
            changes_activations=now != ([inputs.label] if inputs else []),
            weight_bytes=stored_bytes(value, weight, 0),
        )
