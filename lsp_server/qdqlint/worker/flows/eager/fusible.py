"""Finds the batch norms and the ReLUs that `fuse_modules` could put into a layer."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qdqlint.worker.compare.nesting import named_tensors
from qdqlint.worker.compare.tensors import Batch, as_called
from qdqlint.worker.flows.model_copies import call_model

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEADS = (*_CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_TAKE_A_RELU = (*_CONVOLUTIONS, nn.Linear, nn.BatchNorm2d, nn.BatchNorm3d)


def fusible_modules(model: nn.Module, example: Batch) -> dict[str, tuple[str, ...]]:
    """By the name of the layer. A module that is called twice is left out, since fusing changes both."""
    names = {module: name for name, module in model.named_modules()}
    if not any(type(module) in (*NORMS, nn.ReLU) for module in names):
        return {}
    readers = _sole_readers(model, example)
    groups: dict[nn.Module, list[nn.Module]] = {}
    norms = set()
    for head, reader in readers.items():  # In the order of their calls, so a layer comes before its norm.
        if type(head) in _HEADS and type(reader) in NORMS:
            takes_relu = type(head) in _CONVOLUTIONS and type(readers.get(reader)) is nn.ReLU
            groups[head] = [reader, readers[reader]] if takes_relu else [reader]
            norms.add(reader)
        elif type(head) in _TAKE_A_RELU and type(reader) is nn.ReLU and head not in norms:
            groups[head] = [reader]
    return {names[head]: tuple(names[each] for each in group) for head, group in groups.items()}


def _sole_readers(model: nn.Module, example: Batch) -> dict[nn.Module, nn.Module]:
    """Among the modules that run once, the only one that gets each one's output as it was returned."""
    with contextlib.ExitStack() as hooks, torch.no_grad(), as_called(0, example), _Uses() as uses:
        for module in model.modules():
            if next(module.children(), None) is None and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(uses.before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(uses.after))
        uses.add(None, call_model(model, example))
    pairs = ((maker, found[0]) for maker, found in uses.readers.items() if len(found) == 1)
    return {maker: x for maker, x in pairs if x is not None and uses.calls[maker] == uses.calls[x] == 1}


class _Uses(TorchFunctionMode):
    """Who reads the output of each leaf module. None stands for a bare op, or for the model's caller."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()
        self.readers: dict[nn.Module, list[nn.Module | None]] = {}
        self._made: dict[int, tuple[Tensor, nn.Module]] = {}
        self._depth = 0

    def add(self, reader: nn.Module | None, given: Any) -> None:
        for _, tensor in named_tensors(given, ""):
            if made := self._made.get(id(tensor)):
                self.readers.setdefault(made[1], []).append(reader)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[module] += 1
        self._depth += 1
        self.add(module, (args, kwargs))

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        if isinstance(output, Tensor):
            self._made[id(output)] = output, module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_about_its_form = isinstance(result, int | torch.Size | torch.dtype | torch.device)
        if not (self._depth or is_about_its_form):
            self.add(None, (args, kwargs))
        return result
