"""Sketches the batches of a script's data loaders, for `variables.py`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, dataloader

from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.patching import wrap_if_present
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.capture.variables import MOST_ITEMS, Series, sketches_of


def follow_loader(value: Any) -> Series | None:
    """It fills later. None for anything but a loader that always gives its batches in one order."""
    is_fit = issubclass(type(value), DataLoader) and _is_repeatable(value)
    return state().part(_Loaders).follow(value) if is_fit else None


def _is_repeatable(loader: DataLoader[Any]) -> bool:
    """One that shuffles would give a repair other batches than the script, and change the script's too."""
    batches = loader.batch_sampler
    sampler = (
        batches.sampler if type(batches) is BatchSampler else loader.sampler if batches is None else None
    )
    return type(sampler) is SequentialSampler


class _Loaders:
    """To read a loader would run the user's code. So its batches are sketched when the script reads them."""

    def __init__(self) -> None:
        self._series: weakref.WeakKeyDictionary[Any, Series] = weakref.WeakKeyDictionary()
        wrap_if_present(dataloader, "_BaseDataLoaderIter.__next__", self._next)

    def follow(self, loader: DataLoader[Any]) -> Series:
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        return self._series.setdefault(sampler, Series(0, is_loader=True))

    def _next(self, real: Callable[[Any], Any], iterator: Any) -> Any:
        item = real(iterator)
        series = next((x for sampler, x in self._series.items() if sampler is iterator._index_sampler), None)
        if series and (run := listener()) and len(series.items) == iterator._num_yielded - 1 < MOST_ITEMS:
            with run.recording():
                series.length = len(iterator)
                series.items.append(sketches_of(item))
        return item
