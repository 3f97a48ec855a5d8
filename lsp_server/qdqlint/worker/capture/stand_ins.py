"""Some modules change their own weights when they are run or saved, which we must not make them do."""

from __future__ import annotations

from functools import singledispatch

from torch import nn


@singledispatch
def stand_in(module: nn.Module) -> nn.Module:
    """The module itself, unless a flow has registered its class.

    Then it is a shallow copy that has its own of whatever running or saving would change.
    """
    return module
