"""A lazy module has no weights before its first call, and torch refuses to read or copy them."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from qdqlint.worker.capture.failures import UserCodeError


class UninitializedModule(nn.Module):
    """Takes the place of one in our copies, where a call would make other weights than the script's."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._class_name = type(original).__name__

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserCodeError(
            f"A {self._class_name} had no weights yet when the model was quantized. "
            "Call the model once before you quantize it."
        )


def is_uninitialized(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
