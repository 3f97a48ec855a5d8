"""Torch's quantized convolutions put channels last, and some kernels are wrong only for such an input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(value: Any) -> bool:
    if not (isinstance(value, Tensor) and value.is_quantized and value.dim() in _CHANNELS_LAST):
        return False
    return not value.is_contiguous() and value.is_contiguous(memory_format=_CHANNELS_LAST[value.dim()])


def with_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()]) if x.dim() in _CHANNELS_LAST else x
