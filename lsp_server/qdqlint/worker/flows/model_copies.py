"""Deep copies of a model as it stands, which the script's later training or conversion does not reach."""

from __future__ import annotations

import copy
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


def frozen_copy(model: M, fake_quantizes: bool = True) -> M:
    """A copy in evaluation mode, with the observers of its fake quantization off."""
    frozen = detached_copy(model)
    module: Any
    for module in frozen.modules():
        module.training = False  # Exported models refuse `eval()`.
        if hasattr(module, "fake_quant_enabled") and hasattr(module, "disable_observer"):
            module.disable_observer()
            if not fake_quantizes:
                module.disable_fake_quant()
    return frozen


def call_model(model: nn.Module, batch: Batch) -> Any:
    """Calls it with a copy of the batch, on the model's device."""
    return batch.beside(model.parameters()).cloned().given_to(model)
