"""The leaf modules of a traced graph as ops, under the names that export would give them."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.intrinsic.modules.fused import _FusedModule
from torch.nn.utils.parametrize import type_before_parametrizations

from qdqlint.worker.flows.graphs.ops import PythonOp

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd, *_EMBEDDINGS)
_ALIASES = ("identity", "quant_stub", "de_quant_stub")
_RENAMED = {"embedding_bag": "embedding", **dict.fromkeys(_ALIASES, "alias")}


def in_float(module: Any) -> nn.Module:
    """A QAT module with its trained weights, and with batch norm folded into them."""
    is_qat = hasattr(module, "weight_fake_quant") and hasattr(module, "to_float")
    result: nn.Module = module.to_float() if is_qat else module
    return result.requires_grad_(False).eval()


def parts_of(module: nn.Module) -> list[nn.Module]:
    """The modules that were fused into this one, if they run one after the other."""
    is_chain = isinstance(module, _FusedModule) and type(module).forward is nn.Sequential.forward
    return list(module.children()) if is_chain else [module]


def has_a_weight(module: nn.Module) -> bool:
    return isinstance(module, _WEIGHTED) and _is_torchs(module)


def _is_torchs(module: nn.Module) -> bool:
    return type_before_parametrizations(module).__module__.startswith(("torch.nn.", "torch.ao."))


def _name(module: nn.Module) -> str:
    words = type_before_parametrizations(module).__name__.replace("ReLU", "Relu").replace("SiLU", "Silu")
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()
    return "dropout" if "dropout" in name else _RENAMED.get(name, name)


def plain_op(module: nn.Module) -> PythonOp:
    """The op is opaque if the module is the user's own, or has weights that the graph does not show."""
    hides_weights = any(isinstance(each, _WEIGHTED) for each in module.modules())
    is_opaque = hides_weights or isinstance(module, nn.RNNBase | nn.RNNCellBase) or not _is_torchs(module)
    return PythonOp(_name(parts_of(module)[0]), module, "opaque" if is_opaque else None)


def weighted_op(module: Any) -> PythonOp:
    """Takes the weight among its arguments, where the ATen op of its name does."""

    def run(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, nn.Linear):
            return nn.functional.linear(x, weight, module.bias)
        if isinstance(module, _CONVOLUTIONS):
            return module._conv_forward(x, weight, module.bias)
        return torch.func.functional_call(module, {"weight": weight}, (x, *args), kwargs)

    return PythonOp(_name(module), weight_first(run) if isinstance(module, _EMBEDDINGS) else run)


def weight_first(function: Any) -> Any:
    return lambda weight, x, *args, **kwargs: function(x, weight, *args, **kwargs)
