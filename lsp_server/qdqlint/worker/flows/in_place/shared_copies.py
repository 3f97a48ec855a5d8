"""Copies of a module tree that share its weights, so that they cost no memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker.capture.stand_ins import stand_in
from qdqlint.worker.flows.in_place.spill import SpilledTensor
from qdqlint.worker.flows.lazy_modules import UninitializedModule, is_uninitialized


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def frozen_parameter(tensor: Tensor) -> Any:
    """A parameter that `Module.to` does not reach when it moves the original, and that takes no gradient."""
    if not is_plain(tensor) and not isinstance(tensor, SpilledTensor):
        return tensor
    return nn.Parameter(_for_autograd(tensor) if tensor.is_inference() else tensor.detach(), False)


def _for_autograd(tensor: Tensor) -> Tensor:
    """Autograd refuses a tensor that was made under `inference_mode`, but not another over its memory."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.clone()
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def shared_copy(
    root: nn.Module, adjust: Callable[[nn.Module, nn.Module], nn.Module] = lambda module, copy: copy
) -> nn.Module:
    """`adjust` gets each module with its copy. It may change the copy, or return another in its place."""
    copies: dict[int, nn.Module] = {}
    members = {id(module) for module in root.modules()}

    def copy_of(module: nn.Module) -> nn.Module:
        if id(module) in copies:
            return copies[id(module)]
        if is_uninitialized(module):
            return copies.setdefault(id(module), UninitializedModule(module))
        copy = copies[id(module)] = object.__new__(type(module))
        state, source = vars(copy), stand_in(module)
        state.update({name: rebound(value) for name, value in vars(source).items()})
        state.pop("_compiled_call_impl", None)
        if "_orig_mod" in copy._modules:  # What `torch.compile` returns.
            state["forward"] = copy._modules["_orig_mod"]
        state["_parameters"] = {
            name: p if p is None else frozen_parameter(p) for name, p in source._parameters.items()
        }
        state["_buffers"] = {name: b if b is None else b.clone() for name, b in module._buffers.items()}
        copies[id(module)] = adjust(module, copy)
        return copies[id(module)]

    def rebound(value: Any) -> Any:
        if type(value) in (dict, OrderedDict) and not value:  # Most of what a module holds.
            return value.copy()
        if isinstance(value, nn.Module) and id(value) in members:
            return copy_of(value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, rebound(value.__self__))
        if isinstance(value, FunctionType) and hasattr(value, "_torchdynamo_orig_callable"):
            return rebound(value._torchdynamo_orig_callable)  # The compiled one would run the original.
        if isinstance(value, partial):  # How accelerate replaces `forward`.
            return partial(rebound(value.func), *map(rebound, value.args), **value.keywords)
        if isinstance(value, dict):
            entries = value.copy()
            entries.update({key: rebound(item) for key, item in value.items()})
            return entries
        return type(value)(map(rebound, value)) if type(value) in (list, tuple, set) else value

    return copy_of(root)
