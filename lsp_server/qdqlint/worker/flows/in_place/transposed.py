"""GPT-2's `Conv1D`, a linear layer whose weight has its outputs last. Libraries quantize its transpose."""

from __future__ import annotations

from torch import Tensor, nn


def is_transposed(reference: nn.Module) -> bool:
    return type(reference).__name__ == "Conv1D"


def is_linear(reference: nn.Module) -> bool:
    return isinstance(reference, nn.Linear) or is_transposed(reference)


def flipped_for(reference: nn.Module, weight: Tensor) -> Tensor:
    """From the float module's layout to that of `nn.Linear`, or back."""
    return weight.T if is_transposed(reference) else weight
