"""Copies of a module tree that share its weights, so that they cost no memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker.flows.torchao.spilled import Spilled


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def frozen(tensor: Tensor) -> Any:
    """A parameter that `Module.to` does not reach when it moves the original, and that takes no gradient."""
    if not is_plain(tensor) and not isinstance(tensor, Spilled):
        return tensor
    return nn.Parameter(_for_autograd(tensor) if tensor.is_inference() else tensor.detach(), False)


def _for_autograd(tensor: Tensor) -> Tensor:
    """Autograd refuses a tensor that was made under `inference_mode`, but not another over its memory."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.clone()
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def twin_of(root: nn.Module, stand_in: Callable[[nn.Module], nn.Module | None] = lambda _: None) -> nn.Module:
    """`stand_in` may give another module to take one's place."""
    twins: dict[int, nn.Module] = {}
    members = {id(module) for module in root.modules()}

    def module_twin(module: nn.Module) -> nn.Module:
        if id(module) in twins:
            return twins[id(module)]
        if (other := stand_in(module)) is not None:
            return twins.setdefault(id(module), other)
        twin = twins[id(module)] = object.__new__(type(module))
        state = vars(twin)
        state.update({name: rebound(value) for name, value in vars(module).items()})
        state.pop("_compiled_call_impl", None)
        if "_orig_mod" in twin._modules:  # What `torch.compile` returns.
            state["forward"] = twin._modules["_orig_mod"]
        state["_parameters"] = {name: p if p is None else frozen(p) for name, p in module._parameters.items()}
        state["_buffers"] = {name: b if b is None else b.clone() for name, b in module._buffers.items()}
        return twin

    def rebound(value: Any) -> Any:
        if isinstance(value, nn.Module) and id(value) in members:
            return module_twin(value)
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

    return module_twin(root)
