"""torch's autocast. A model runs under it as it did in the script, and our own arithmetic never does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


@dataclass(frozen=True)
class Autocast:
    """The dtype that it casts to, for each type of device that it is on for. False if there is none."""

    dtypes: tuple[tuple[str, torch.dtype], ...] = ()

    @staticmethod
    def now() -> Autocast:
        enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
        return Autocast(tuple((each, torch.get_autocast_dtype(each)) for each in enabled))

    @staticmethod
    def of_script() -> Autocast:
        """The one that the script is under, even while we have switched it off."""
        return Autocast.now() or _switched_off.get(Autocast())

    def __bool__(self) -> bool:
        return bool(self.dtypes)

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        """Without torch's cache of cast weights, which the script's own block would go on to use."""
        with contextlib.ExitStack() as blocks:
            for device_type, dtype in self.dtypes:
                blocks.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            yield

    def around(self, function: Callable[_P, _T]) -> Callable[_P, _T]:
        return self.on()(function) if self else function


_switched_off: ContextVar[Autocast] = ContextVar("switched_off")


@contextlib.contextmanager
def autocast_off() -> Iterator[Autocast]:
    """Gives the one that it has switched off."""
    before = Autocast.now()
    with contextlib.ExitStack() as blocks:
        for device_type, _ in before.dtypes:
            blocks.enter_context(torch.autocast(device_type, enabled=False))
        if before:
            blocks.callback(_switched_off.reset, _switched_off.set(before))
        yield before
