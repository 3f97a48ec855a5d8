"""Other torchao configs for a layer, each one step away from its own, and applied by torchao itself."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.report import Layer, QParams
from qdqlint.report.layer import CUSTOM
from qdqlint.worker.flows.in_place.bare_weights import bare_weights
from qdqlint.worker.flows.in_place.candidates import WeightCandidate
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.recipes import GROUP_SIZE
from qdqlint.worker.flows.torchao import tensors


def _config(dtype: str, group: int | None, inputs: QParams | None, symmetric: bool = True) -> str:
    """A config as an expression, in the names of `torch` and of `torchao.quantization`."""
    if dtype.startswith("float8"):
        return "Float8WeightOnlyConfig()"
    if dtype == "int8" and symmetric and not group and (not inputs or inputs.symmetric):
        return _current("Int8DynamicActivationInt8WeightConfig" if inputs else "Int8WeightOnlyConfig")
    prefix, blocks = "weight_" if inputs else "", f"PerGroup({group})" if group else "PerAxis(0)"
    arguments = f"weight_dtype=torch.{dtype}, {prefix}granularity={blocks}"
    if not symmetric:
        arguments += f", {prefix}mapping_type=MappingType.ASYMMETRIC"
    return f"{'Int8DynamicActivationIntxWeightConfig' if inputs else 'IntxWeightOnlyConfig'}({arguments})"


def _current(config: str) -> str:
    """Before torchao 0.18, the default of the int8 configs is a version that warns of its deprecation."""
    from torchao import quantization

    return (
        f"{config}(version=2)" if getattr(getattr(quantization, config), "version", 2) < 2 else f"{config}()"
    )


def spelling_of(pair: LayerPair, weight: QParams) -> str | None:
    """Integer weights go with float inputs, or with int8 ones that are quantized token by token."""
    inputs = next(iter(pair.layer.input_qparams), None)
    is_kept = not inputs or (inputs.dtype, inputs.granularity, inputs.dynamic) == ("int8", "per-token", True)
    if not is_kept or not isinstance(pair.reference, nn.Linear | nn.Embedding):
        return None
    return _config(weight.dtype, weight.group_size, inputs, bool(weight.symmetric))


def _choices(layer: Layer, fan_in: int) -> Iterator[tuple[str, str, str]]:
    weight, inputs = layer.weight_qparams, next(iter(layer.input_qparams), None)
    assert weight
    is_integer, symmetric = weight.quant_min is not None, weight.symmetric is not False
    dtype = weight.dtype if is_integer or weight.dtype.startswith("float8") else "int8"
    if weight.granularity == "per-tensor" and (is_integer or not inputs):
        yield "per-channel", f"{dtype} per-channel", _config(dtype, None, inputs)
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


def _like_the_others(layers: Sequence[Layer], fan_in: int) -> str:
    """A config for a layer whose shape its own config refused."""
    model = next((each.weight_qparams for each in layers if each.weight_qparams), None)
    if not model or model.quant_min is None:
        return _config("int8", None, None)
    sizes = range(model.group_size or 0, 7, -1)
    return _config(model.dtype, next((size for size in sizes if fan_in % size == 0), None), None)


def candidates_for(
    pair: LayerPair, layers: Sequence[Layer], custom: Mapping[str, Any]
) -> Iterator[WeightCandidate]:
    if not isinstance(pair.reference, nn.Linear | nn.Embedding):
        if pair.layer.left_in_float and pair.layer.override is not None:
            yield from _for_bare_weights(pair.reference)
        return
    layer, fan_in = pair.layer, pair.reference.weight.shape[1]
    choices = list(_choices(layer, fan_in)) if layer.weight_qparams else []
    is_in_attention = isinstance(pair.reference, nn.modules.linear.NonDynamicallyQuantizableLinear)
    if layer.left_in_float and layer.override is not None and not is_in_attention:
        choices = [("default", "quantized", _like_the_others(layers, fan_in))]
    for key, name, spelling in choices:
        yield WeightCandidate(key, name, partial(_quantized, _made(spelling)), spelling, by_rows=True)
    for name, own in custom.items() if layer.quantized else ():
        yield WeightCandidate(CUSTOM + name, name, partial(_quantized, own))


def _for_bare_weights(module: nn.Module) -> Iterator[WeightCandidate]:
    """torchao's integer weights work only in `F.linear`, and only int8 ones can be a stack of matrices."""
    if not (names := tuple(bare_weights(module))) or type(module).__name__ == "Conv1D":
        return
    spelling = _config("int8", None, None)
    is_batched = getattr(getattr(module, "config", None), "_experts_implementation", None) not in (
        None,
        "eager",
    )
    setup = 'set_experts_implementation("eager")' if is_batched else None
    quantize = partial(_quantized, _made(spelling))
    yield WeightCandidate("default", "int8 weights", quantize, spelling, parameters=names, setup=setup)


def _made(spelling: str) -> Any:
    """A shadow runs the very expression that a fix would write."""
    from torchao import quantization

    return eval(spelling, {"torch": torch}, vars(quantization))


def _quantized(config: Any, weight: Tensor) -> Quantization:
    from torchao.quantization import quantize_

    config = copy.copy(config)
    if hasattr(config, "set_inductor_config"):
        config.set_inductor_config = False  # It would change the script's global settings.
    holder = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    holder.weight = nn.Parameter(weight, requires_grad=False)
    quantize_(holder, config)
    return tensors.quantization_of(holder.weight)
