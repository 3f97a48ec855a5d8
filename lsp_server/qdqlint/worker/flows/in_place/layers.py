"""Finds the layers of a float model, and pairs each with its namesake in the quantized model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.report import Layer, QParams
from qdqlint.worker.capture.constructions import Origin
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.model_pair import Quantize, Site, Weight
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place.bare_weights import bare_weights
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.spill import loaded, weight_address
from qdqlint.worker.flows.in_place.transposed import is_transposed

TORCH_LAYERS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)


@dataclass(frozen=True)
class Quantization:
    """How a library has quantized one module."""

    weight: QParams | None = None
    dequantized: Callable[[], Tensor] | None = None
    """The stored weight, in the float one's shape and dtype. It goes with `weight`."""
    input: QParams | None = None
    quantize_input: Quantize | None = None
    """Quantizes and dequantizes the module's first argument."""
    is_complete: bool = True
    """Whether the above is all that the module does. If not, its whole error counts as one site."""
    weight_names: Sequence[str] = ("weight",)
    """The float parameters that the weight stands for. Several stand side by side in it."""
    channel_dim: int = 0
    bias: Tensor | None = None
    """The quantized module's, where a repair has made it differ from the float one."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The stored bytes of parameters, where `weight` does not tell them."""

    def laid_out_like(self, reference: nn.Module) -> Quantization:
        """For a library that holds the weight of every linear layer as `nn.Linear` does."""
        if not is_transposed(reference) or not (stored := self.dequantized):
            return self
        return dataclasses.replace(self, dequantized=lambda: stored().T, channel_dim=1 - self.channel_dim)


class ModuleReader:
    """Tells layers from other modules, and reads how they are quantized. Each library has a subclass."""

    includes_children = False
    """Whether the modules inside a layer are part of it, and so no layers themselves."""

    def quantization(self, reference: nn.Module, counterpart: nn.Module) -> Quantization | None:
        """Asked for every module of the float model, with its namesake. None if that is not quantized."""
        raise NotImplementedError

    def weights(self, reference: nn.Module) -> dict[str, Tensor]:
        return matrices(reference)

    def is_leaf(self, reference: nn.Module) -> bool:
        """A leaf with a weight is a layer, even if it stays in float."""
        return next(reference.children(), None) is None or isinstance(reference, nn.MultiheadAttention)

    def op(self, reference: nn.Module) -> str:
        return "linear" if isinstance(reference, nn.Linear) else type(reference).__name__.lower()

    def run_alone(self, counterpart: nn.Module, arguments: Batch) -> Any:
        """Runs a quantized module on the arguments that its float namesake got."""
        return counterpart(*arguments.args, **arguments.kwargs)


def matrices(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.named_parameters(recurse=False) if value.dim() > 1}


def side_by_side(weights: Sequence[Tensor]) -> Tensor:
    """The matrices of a recurrent layer have the same rows, and so make one weight."""
    return torch.cat(list(weights), 1) if len(weights) > 1 else weights[0]


def pair_layers(
    reader: ModuleReader,
    float_model: nn.Module,
    counterparts: Mapping[str, nn.Module],
    origins: Mapping[str, Origin],
    fusions: Mapping[str, tuple[str, ...]] | None = None,
) -> list[LayerPair]:
    """`counterparts` are the quantized model's modules, and `fusions` the ops fused into each, by name."""
    pairs: list[LayerPair] = []
    inside: tuple[str, ...] = ()
    counted: set[int] = set()

    def size(name: str, value: Tensor, found: Quantization | None) -> int:
        if found and name in found.sizes:
            return found.sizes[name]
        if found and found.weight and name in found.weight_names:
            return stored_bytes(value, found.weight, found.channel_dim)
        if not found:  # A layer that is quantized in an unknown way has a weight of its own.
            if weight_address(value) in counted:
                return 0
            counted.add(weight_address(value))
        return stored_bytes(value, None, 0)

    for name, module in float_model.named_modules():
        if (counterpart := counterparts.get(name)) is None or name.startswith(inside):
            continue
        found, weights = reader.quantization(module, counterpart), reader.weights(module)
        bare = bare_weights(module)
        # A subclass may hold modules beside its weight, such as a norm or an adapter.
        is_layer = reader.is_leaf(module) or isinstance(module, TORCH_LAYERS)
        if not (found or bare or (weights and is_layer)):
            continue
        is_whole = reader.is_leaf(module) or (found is not None and not bare)
        weights = weights | bare if found or is_layer else bare
        inside += (f"{name}.",) * (reader.includes_children and is_whole)
        origin = _nearest(origins, name)
        layer = Layer(
            name or type(module).__name__,
            reader.op(module),
            quantized=found is not None,
            module=name,
            fused=(fusions or {}).get(name, ()),
            definition=origin.definition,
            library_definition=origin.library,
            input_qparams=(found.input,) if found and found.input else (),
            weight_qparams=found.weight if found else None,
            weight_bytes=sum(size(key, value, found) for key, value in weights.items()),
        )
        pair = LayerPair(layer, module, counterpart)
        pairs.append(_with_sites(pair, len(pairs), found, reader) if found else pair)
    return pairs


def _nearest(origins: Mapping[str, Origin], name: str) -> Origin:
    """A library may make modules of its own inside the user's, as in an LSTM or an attention."""
    while name and name not in origins:
        name = name.rpartition(".")[0]
    return origins.get(name, Origin())


def _with_sites(pair: LayerPair, index: int, found: Quantization, reader: ModuleReader) -> LayerPair:
    def values() -> list[Tensor]:
        return [
            (bare_weights(pair.reference) | reader.weights(pair.reference))[name]
            for name in found.weight_names
        ]

    pair = dataclasses.replace(pair, alone=partial(reader.run_alone, pair.counterpart))
    site = Site(index, "output", QParams("custom"))
    if found.weight and found.dequantized:
        site = Site(index, "weight", found.weight, channel_dim=found.channel_dim)
        weight = Weight(site, lambda: side_by_side([loaded(each) for each in values()]), found.dequantized)
        pair = dataclasses.replace(pair, weight=weight, weight_names=found.weight_names, bias=found.bias)
    if not found.is_complete:
        return dataclasses.replace(pair, whole=site)
    if not found.input:
        return pair
    channels = 1 if pair.weight and values()[0].dim() > 2 else -1
    site = Site(index, "input", found.input, found.quantize_input, channels)
    return dataclasses.replace(pair, input_sites=(site,))
