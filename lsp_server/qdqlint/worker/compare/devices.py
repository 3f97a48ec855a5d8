"""What differs between the devices that a model may be on.

The script may have changed torch's default device, and its `forward` relies on that during our passes too. So
the default stays as it is, and every tensor that we make names its device.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_WITH_FLOAT64 = ("cpu", "cuda")


def in_float64(values: Any) -> Tensor:
    """Converts a tensor or numbers, and moves them to the CPU unless their device has float64."""
    if not isinstance(values, Tensor):
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    return (values if values.device.type in _WITH_FLOAT64 else values.cpu()).double()


@contextlib.contextmanager
def standard_defaults() -> Iterator[None]:
    """For a library's code that works for us alone, and does not name the device and dtype of its tensors."""
    with contextlib.ExitStack() as defaults:
        if torch.get_default_device().type != "cpu":  # This slows every op down.
            defaults.enter_context(torch.device("cpu"))
        defaults.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield
