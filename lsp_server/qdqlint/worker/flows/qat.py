"""A model that was trained with fake quantization, as it stood when it was converted."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from qdqlint.worker.compare.tensors import Batch

M = TypeVar("M", bound=nn.Module)


def is_fake_quantized(model: nn.Module) -> bool:
    return any(hasattr(module, "fake_quant_enabled") for module in model.modules())


def detached_copy(model: M) -> M:
    # A tensor that a training step left on a module cannot be copied with its history.
    held = (value for module in model.modules() for value in (*vars(module).values(), *module.buffers(False)))
    detached = {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and each.grad_fn}
    return copy.deepcopy(model, detached)


def frozen_copy(model: M) -> M:
    """In evaluation mode, and with its observers off."""
    twin = detached_copy(model)
    for module in twin.modules():
        module.training = False  # Exported models refuse `eval()`.
        if hasattr(module, "fake_quant_enabled"):
            module.disable_observer()  # type: ignore[operator]
    return twin


def without_fake_quantization(model: M) -> M:
    twin = frozen_copy(model)
    for module in twin.modules():
        if hasattr(module, "fake_quant_enabled"):
            module.disable_fake_quant()  # type: ignore[operator]
    return twin


def runner(model: nn.Module) -> Callable[[Batch], Any]:
    def run(batch: Batch) -> Any:
        batch = batch.beside(model.parameters())
        return model(*batch.args, **batch.kwargs)

    return run
