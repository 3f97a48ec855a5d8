"""Deep copies of a model as it stands, which the script's later training or conversion does not reach."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from qdqlint.worker.compare.tensors import Batch, is_dense
from qdqlint.worker.flows.lazy_modules import UninitializedModule, is_uninitialized

M = TypeVar("M", bound=nn.Module)


def is_fake_quantized(model: nn.Module) -> bool:
    return any(hasattr(module, "fake_quant_enabled") for module in model.modules())


def detached_copy(model: M) -> M:
    """Also of what `deepcopy` refuses: lazy modules, most sparse layouts, and tensors with a history."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if is_uninitialized(module):
            copies[id(module)] = UninitializedModule(module)
        for held in (*vars(module).values(), *module.buffers(False), *module.parameters(False)):
            if isinstance(held, Tensor) and (held.grad_fn or not is_dense(held)):
                own = held.detach().clone()
                copies[id(held)] = nn.Parameter(own, False) if isinstance(held, nn.Parameter) else own
    return copy.deepcopy(model, copies)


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
