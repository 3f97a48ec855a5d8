"""Makes a parameter of a weight that is none: a buffer, an attribute, or one that `weight_norm` computes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qdqlint.worker.flows.in_place.layers import TORCH_LAYERS, matrices
from qdqlint.worker.flows.in_place.shared_copies import frozen_parameter


def unregistered_weight(module: nn.Module) -> dict[str, Tensor]:
    """Empty if a hook makes it of other parameters at each call, as for pruning."""
    if not isinstance(module, TORCH_LAYERS):
        return {}
    weight = module._buffers.get("weight", vars(module).get("weight"))
    if type(weight) is not Tensor or not weight.is_floating_point():
        return {}
    return {} if matrices(module) else {"weight": weight}


def lacks_a_parameter(module: nn.Module) -> bool:
    return parametrize.is_parametrized(module) or bool(unregistered_weight(module))


def register_weights(copy: nn.Module) -> None:
    """Not by `remove_parametrizations`, which changes the class that a copy shares with its original."""
    with torch.inference_mode(False), torch.no_grad():
        for module in list(copy.modules()):
            for name, value in unregistered_weight(module).items():
                delattr(module, name)
                module._parameters[name] = frozen_parameter(value)
            if parametrize.is_parametrized(module):
                _fold(module)


def _fold(module: nn.Module) -> None:
    plain_class = parametrize.type_before_parametrizations(module)
    computed = module._modules.pop("parametrizations")
    assert computed is not None
    for name, compute in computed.eval().named_children():
        module._parameters[name] = nn.Parameter(compute(), requires_grad=False)
    object.__setattr__(module, "__class__", plain_class)
