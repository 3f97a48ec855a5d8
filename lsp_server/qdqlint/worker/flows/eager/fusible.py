"""Finds the batch norms, and the ReLUs after them, that `fuse_modules` could put into a layer."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker.compare.tensors import Batch, same_randomness
from qdqlint.worker.flows.model_copies import call_model

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEADS = (*_CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def fusible_modules(model: nn.Module, example: Batch) -> dict[str, tuple[str, ...]]:
    """By the name of the layer. A module that is called twice is left out, since fusing changes both."""
    names = {module: name for name, module in model.named_modules()}
    if not any(type(module) in _NORMS for module in names):
        return {}
    readers, found = _sole_readers(model, example), {}
    for head, norm in readers.items():
        if type(head) in _HEADS and type(norm) in _NORMS:
            takes_relu = type(head) in _CONVOLUTIONS and type(readers.get(norm)) is nn.ReLU
            group = [norm, readers[norm]] if takes_relu else [norm]
            found[names[head]] = tuple(names[module] for module in group)
    return found


def _sole_readers(model: nn.Module, example: Batch) -> dict[nn.Module, nn.Module]:
    """Among the modules that run once, the only one that gets each one's output as it was returned."""
    calls: Counter[nn.Module] = Counter()
    made: dict[int, tuple[Tensor, int, nn.Module]] = {}
    readers: dict[nn.Module, list[nn.Module]] = {}

    def before(module: nn.Module, args: tuple[Any, ...]) -> None:
        calls[module] += 1
        for tensor, version, maker in (made[id(each)] for each in args if id(each) in made):
            if tensor._version == version:  # Else something like `out += identity` came in between.
                readers.setdefault(maker, []).append(module)

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor):
            made[id(output)] = output, output._version, module

    with contextlib.ExitStack() as hooks, torch.no_grad(), same_randomness(0, example):
        for module in model.modules():
            if next(module.children(), None) is None and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(after))
        call_model(model, example)
    pairs = ((maker, found[0]) for maker, found in readers.items() if len(found) == 1)
    return {maker: reader for maker, reader in pairs if calls[maker] == calls[reader] == 1}
