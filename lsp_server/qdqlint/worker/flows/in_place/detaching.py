"""Lets a `forward` that was written for `no_grad` run while we follow its gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from qdqlint.worker.compare.nesting import map_tensors

_WITHOUT_GRADIENT = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__}


class Detaching(TorchFunctionMode):
    """While active, detaches the operands of the functions that refuse a tensor with a gradient."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in _WITHOUT_GRADIENT and args[0].requires_grad:
            args = (args[0].detach(), *args[1:])
        elif kwargs and kwargs.get("out") is not None:
            args, kwargs = map_tensors(Tensor.detach, (args, kwargs))
        return function(*args, **(kwargs or {}))
