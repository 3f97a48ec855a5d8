"""A model after `quantize_`, which can also be run as the float model that it was."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qdqlint.repairs.batches import Call, copy_of_call
from qdqlint.repairs.stored_weight import StoredWeight, is_quantized_tensor

_LAYER_FUNCTIONS = (functional.linear, functional.conv2d)


@dataclass(eq=False)
class TreeLayer:
    name: str
    module: nn.Module
    stored: StoredWeight
    weight: Tensor
    """The library's quantized tensor."""


@dataclass
class LayerCall:
    layer: TreeLayer
    input: Tensor
    bias: Tensor | None
    geometry: tuple[Any, ...]
    """A convolution's stride, padding, dilation and groups."""
    mask: Tensor | None
    """The batch's `attention_mask`."""

    def columns(self) -> Tensor:
        """What the weight multiplies, without padding, as [groups, positions, columns]."""
        x, weight = self.input.float(), self.layer.weight
        if weight.ndim == 2:
            if self.mask is not None and x.shape[:-1] in (self.mask.shape, (self.mask.numel(),)):
                x = x[self.mask.to(x.device).reshape(x.shape[:-1]) != 0]
            return x.reshape(1, -1, x.shape[-1])
        channels, taps = x.shape[-3], weight.shape[2:].numel()
        picks = torch.eye(taps, device=x.device).view(taps, 1, *weight.shape[2:]).repeat(channels, 1, 1, 1)
        stride, padding, dilation, *_ = self.geometry
        patches = functional.conv2d(x, picks, None, stride, padding, dilation, channels).movedim(-3, -1)
        patches = patches.reshape(-1, channels // weight.shape[1], weight.shape[1], taps)
        return patches.permute(1, 0, 3, 2).flatten(2)


class ModuleTree:
    def __init__(self, model: nn.Module, floats: Mapping[str, Tensor]) -> None:
        self.model = model
        self.layers: dict[int, TreeLayer] = {}
        """Those that can be repaired, by the id of their quantized weight."""
        self.floats: dict[int, Tensor] = {}
        """By the id of a parameter, what the float model has in its place."""
        self.biases: dict[TreeLayer, Tensor] = {}
        """Corrected ones. The modules get them in the end, since the float model needs its own."""
        self.dequantized: dict[TreeLayer, Tensor] = {}
        """The weight that was repaired last, which the library would dequantize anew for each batch."""
        self.left: dict[str, str] = {}
        """By the name of a layer, why it stays as it is."""
        holders: dict[int, list[tuple[str, nn.Module, str, Tensor]]] = {}
        for name, module in model.named_modules():
            for key, tensor in module.named_parameters(recurse=False):
                if is_quantized_tensor(tensor):
                    holders.setdefault(id(tensor), []).append((name, module, key, tensor))
        for name, tensor in model.named_parameters():
            if not is_quantized_tensor(tensor) and _has_changed(tensor, floats.get(name, tensor)):
                raise ValueError(f"{name} has changed since float_weights: a model can be repaired only once")
        if not holders:
            raise ValueError("the model has no quantized weight: call repair_quantized after quantize_")
        for first, *others in holders.values():
            self._add(*first, floats, is_shared=bool(others))

    def _add(
        self,
        name: str,
        module: nn.Module,
        key: str,
        weight: Tensor,
        floats: Mapping[str, Tensor],
        is_shared: bool,
    ) -> None:
        prefix = f"{name}." if name else ""
        name, original = name or type(module).__name__, floats.get(prefix + key)
        if original is None or is_quantized_tensor(original) or original.shape != weight.shape:
            self.left[name] = "float_weights did not see their float weight"
            return
        # A packed format may hold the bias too, which the float weight alone would lose.
        if prefix + "bias" not in floats or getattr(module, "bias", None) is not None:
            self.floats[id(weight)] = original.to(weight.device, weight.dtype)
        stored = StoredWeight.of(weight)
        if stored is None or key != "weight" or weight.ndim not in (2, 4):
            self.left[name] = "their format cannot be written"
        elif is_shared:
            self.left[name] = "another module shares their quantized weight"
        else:
            self.layers[id(weight)] = TreeLayer(name, module, stored, weight)

    def float_of(self, parameter: Tensor) -> Tensor:
        return self.floats.get(id(parameter), parameter)

    def run(
        self,
        call: Call,
        before_layer: Callable[[LayerCall], None] = lambda _: None,
        as_float: bool = True,
        inside: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Any:
        """`inside` is entered last, so a mode there sees the model's own parameters."""
        args, kwargs = copy.deepcopy(copy_of_call(call))  # A batch may hold a cache, which a pass fills.
        names = list(inspect.signature(self.model.forward).parameters)
        given = dict(zip(names, args, strict=False)) | kwargs
        if "use_cache" in names and "use_cache" not in given and given.get("past_key_values") is None:
            kwargs["use_cache"] = False
        mode = _LayerInterceptor(self, before_layer, as_float, given.get("attention_mask"))
        with torch.no_grad(), mode, inside or contextlib.nullcontext():
            return self.model(*args, **kwargs)


def _has_changed(tensor: Tensor, original: Tensor) -> bool:
    return tensor.data_ptr() != original.data_ptr() and not torch.equal(tensor, original.to(tensor))


@dataclass
class _LayerInterceptor(TorchFunctionMode):
    """Unlike a hook, a mode belongs to one thread, and leaves nothing on the model."""

    tree: ModuleTree
    before_layer: Callable[[LayerCall], None]
    as_float: bool
    mask: Any

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LAYER_FUNCTIONS and len(args) > 1 and (layer := self.tree.layers.get(id(args[1]))):
            kwargs = dict(kwargs)
            bias = args[2] if len(args) > 2 else kwargs.pop("bias", None)
            defaults = {"stride": 1, "padding": 0, "dilation": 1}
            geometry = *args[3:], *(kwargs.get(*each) for each in list(defaults.items())[len(args[3:]) :])
            mask = self.mask if isinstance(self.mask, Tensor) else None
            self.before_layer(LayerCall(layer, args[0], bias, geometry, mask))
            weight = args[1]
            if not self.as_float:
                weight, bias = self.tree.dequantized.get(layer, weight), self.tree.biases.get(layer, bias)
            args = args[0], weight, bias, *args[3:]
        if self.as_float:
            floats = self.tree.floats
            args = [floats.get(id(each), each) for each in args]
            kwargs = {key: floats.get(id(each), each) for key, each in kwargs.items()}
        return func(*args, **kwargs)


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Evaluates the model, and puts back its modes, its buffers and the random generators."""
    modules = [(each, each.training, dict(each._buffers)) for each in model.modules()]
    copies = {id(each): each.clone() for each in model.buffers()}
    for module, _, buffers in modules:
        module.training = False
        module._buffers.update({name: copies.get(id(each)) for name, each in buffers.items()})
    try:
        with torch.random.fork_rng({each.device for each in model.parameters() if each.is_cuda}):
            yield
    finally:
        for module, training, buffers in modules:
            module.training, module._buffers = training, buffers
