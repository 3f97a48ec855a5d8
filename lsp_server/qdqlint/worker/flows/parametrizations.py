"""Turns a weight that is computed at each call, as by `weight_norm`, into a parameter like any other."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.utils import parametrize


def fold_parametrizations(copy: nn.Module) -> None:
    """Not by `remove_parametrizations`, which changes the class that a copy shares with its original."""
    for module in list(filter(parametrize.is_parametrized, copy.modules())):
        plain_class = parametrize.type_before_parametrizations(module)
        computed = module._modules.pop("parametrizations")
        assert computed is not None
        with torch.inference_mode(False), torch.no_grad():
            for name, compute in computed.eval().named_children():
                module._parameters[name] = nn.Parameter(compute(), requires_grad=False)
        object.__setattr__(module, "__class__", plain_class)
