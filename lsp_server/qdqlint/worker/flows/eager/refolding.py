"""Fuses a float model as its quantized one was fused, where we did not see that happen."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.intrinsic.modules.fused import _FusedModule
from torch.nn.utils import fusion

from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, as_called, float_outputs
from qdqlint.worker.flows.eager.copies import float_copy
from qdqlint.worker.flows.in_place.pair import evaluating
from qdqlint.worker.flows.model_copies import call_model
from qdqlint.worker.flows.native import kernels

_FOLDABLE = (nn.Linear, nn.modules.conv._ConvNd)
_SAME_FUNCTION = 1e-6
"""The relative squared error that folding a norm may cause."""


def refolded(
    original: nn.Module, counterparts: Mapping[str, nn.Module], example: Batch
) -> tuple[nn.Module, dict[str, tuple[str, ...]]]:
    """A fused copy of the float model, and the ops that went into each of its modules."""
    model = float_copy(original)
    modules, fused = dict(model.named_modules()), {}
    norms = _norms_by_producer(model, example)
    for name, module in modules.items():
        counterpart = counterparts.get(name)
        if not name or counterpart is None or kernels.is_fused(module):
            continue
        ops: tuple[str, ...] = ()
        norm = norms.get(module)
        # Fusion leaves nothing, or an identity, where the norm was.
        if norm and isinstance(counterparts.get(norm, nn.Identity()), nn.Identity):
            module, ops = _folded(module, modules[norm]), ("batch_norm",)
            model.set_submodule(norm, nn.Identity())
        if type(counterpart).__name__.startswith(("ConvReLU", "LinearReLU", "BNReLU")):
            # The model's own ReLU stays, and now changes nothing.
            module, ops = _FusedModule(module, nn.ReLU()), (*ops, "relu")
        if ops:
            model.set_submodule(name, module.eval().requires_grad_(False))
            fused[name] = ops
    if fused and not _agree(original, model, example):
        raise ValueError(
            "the quantized model has fused modules that do not follow each other in the float model, or "
            f"whose results are read in between; check the groups of {', '.join(fused)}"
        )
    return model, fused


def _agree(original: nn.Module, fused: nn.Module, example: Batch) -> bool:
    def outputs(model: nn.Module) -> list[Tensor]:
        with evaluating(model), as_called(0, example):
            return [x.float().nan_to_num(0, 0, 0) for x in float_outputs(call_model(model, example)).values()]

    both = zip(outputs(original), outputs(fused), strict=True)
    return all(a.shape != b.shape or energy(a - b) <= _SAME_FUNCTION * energy(a) for a, b in both)


def _folded(module: Any, norm: Any) -> nn.Module:
    if isinstance(module, nn.Linear):
        return fusion.fuse_linear_bn_eval(module, norm)
    folded: nn.Module = fusion.fuse_conv_bn_eval(module, norm, transpose=module.transposed)
    return folded


def _norms_by_producer(model: nn.Module, example: Batch) -> dict[nn.Module, str]:
    """Runs the model to find them, since the order in which modules are defined says nothing."""
    names = {module: name for name, module in model.named_modules()}
    made: dict[int, tuple[Tensor, nn.Module]] = {}
    norms: dict[nn.Module, str] = {}

    def note(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if isinstance(module, _FOLDABLE):
            made[id(output)] = output, module
        elif args and id(args[0]) in made:
            norms[made[id(args[0])][1]] = names[module]

    with contextlib.ExitStack() as hooks, torch.no_grad(), as_called(0, example):
        for module in names:
            if isinstance(module, (*_FOLDABLE, nn.modules.batchnorm._BatchNorm)):
                hooks.enter_context(module.register_forward_hook(note))
        call_model(model, example)
    return norms
