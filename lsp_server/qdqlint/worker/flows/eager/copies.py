"""Our own copies of the script's models, in which every layer is a module that gets called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.ao.nn.quantized import FloatFunctional, QFunctional
from torch.ao.quantization.quantize import _remove_qconfig

from qdqlint.worker.flows.in_place.weight_parameters import register_weights
from qdqlint.worker.flows.model_copies import frozen_copy
from qdqlint.worker.flows.native.functional_module import FunctionalModule


def float_copy(prepared: nn.Module) -> nn.Module:
    """A copy without observers and fake quantization, with the norms folded that `convert` would fold."""
    model = frozen_copy(prepared)
    register_weights(model)
    _swap(model, _without_fake_quantization)
    _remove_qconfig(model)
    _swap(model, lambda x: FunctionalModule(FloatFunctional()) if isinstance(x, FloatFunctional) else x)
    for module in model.modules():
        module.training = False
    return model.requires_grad_(False)


def quantized_copy(converted: nn.Module) -> nn.Module:
    model, functionals = frozen_copy(converted), FloatFunctional | QFunctional
    _swap(model, lambda each: FunctionalModule(each) if isinstance(each, functionals) else each)
    return model


def _without_fake_quantization(module: Any) -> Any:
    if hasattr(module, "weight_fake_quant"):
        if type(module).__module__.startswith("torch.") and hasattr(module, "to_float"):
            return module.to_float()
        module.weight_fake_quant = nn.Identity()
    return module


def _swap(model: nn.Module, change: Callable[[nn.Module], nn.Module]) -> None:
    """A module that has several names is still one module afterwards."""
    changed: dict[nn.Module, nn.Module] = {}
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None:
                if child not in changed:
                    changed[child] = change(child)
                if changed[child] is not child:  # A scripted parent takes no assignment.
                    parent._modules[name] = changed[child]
