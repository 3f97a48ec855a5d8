"""Weights that are parameters of a module which no library knows as a layer, such as stacked experts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qdqlint.worker.compare.nesting import named_tensors

_CONTAINERS = (nn.Module, nn.Sequential, nn.ParameterList, nn.ParameterDict)
_LEAST_WIDTH = 8
_TABLES = re.compile("pos|emb|table|token|bias|cls")
_PRODUCTS = re.compile("linear|matmul|einsum|tensordot|mm(_|$)")


def bare_weights(module: nn.Module) -> dict[str, Tensor]:
    """Its own parameters that have the shape of a weight, and not the name of a table that is added."""
    if any(cls.__module__.startswith("torch.") and cls not in _CONTAINERS for cls in type(module).__mro__):
        return {}
    return {
        name: value
        for name, value in module.named_parameters(recurse=False)
        if value.dim() > 1 and len(value) > 1 and min(value.shape[-2:]) >= _LEAST_WIDTH
        if not _TABLES.search(name)
    }


class WeightUses(TorchFunctionMode):
    """While active, sees what the bare weights of some layers are used for, by the index of each layer."""

    def __init__(self, modules: Iterable[tuple[int, nn.Module]]) -> None:
        super().__init__()
        self._owners = WeakIdKeyDictionary({x: i for i, each in modules for x in bare_weights(each).values()})
        """It gains the slices, casts and other tensors that are made of one weight alone."""
        self._read: set[int] = set()
        self._multiplied: set[int] = set()

    @property
    def never_multiplied(self) -> set[int]:
        """The layers whose parameters were read, but are no weights after all."""
        return self._read - self._multiplied

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        operands = [each for _, each in named_tensors((args, kwargs), "") if each.is_floating_point()]
        if owners := [self._owners[each] for each in operands if each in self._owners]:
            if _PRODUCTS.search(getattr(function, "__name__", "").partition(".")[0]):
                self._multiplied.update(owners)
            elif len(owners) < len(operands):
                self._read.update(owners)
            else:
                self._owners.update({each: owners[0] for _, each in named_tensors(result, "")})
        return result
