"""Chooses the batches of one comparison. They stay in their stores, and are loaded one at a time."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from qdqlint.worker.capture.batches import BatchStore, content_key
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.tensors import Batch

_BYTES_PER_BATCH = 32 << 20
"""The compared batches may take this much on average, and there is always at least one."""


@dataclass(frozen=True)
class SelectedBatch:
    """A batch that will be compared, with the hash of its data and a way to load it."""

    load: Callable[[], Batch]
    key: bytes
    is_calibrated: bool = False

    @staticmethod
    def of(batch: Batch) -> SelectedBatch:
        return SelectedBatch(lambda: batch, content_key(batch))


class LazyBatches(Sequence[Batch]):
    """Selected batches as a sequence that loads each one when it is asked for."""

    def __init__(self, selected: Sequence[SelectedBatch]) -> None:
        self._selected = selected

    def __len__(self) -> int:
        return len(self._selected)

    def __getitem__(self, index: Any) -> Any:
        return self._selected[index].load()


class BatchSelection:
    """Chooses up to `most` batches for one conversion, or all of them for 0.

    Half are calibration's. The others are the first new ones that the script gives to the quantized model, or
    more of calibration's.
    """

    def __init__(self, calibration: BatchStore, most: int) -> None:
        self._calibration = calibration
        self._most = most or math.inf
        self._order = random.Random(0).sample(range(len(calibration)), len(calibration))
        self._half = min(len(self._order), most // 2) if most else len(self._order)
        self._held_out = BatchStore(most_bytes=math.inf)
        taken_bytes = sum(map(calibration.size, self._order[: self._half]))
        self._bytes_left = self._most * _BYTES_PER_BATCH - taken_bytes
        self._used = self._half

    def sample(self, count: int) -> list[SelectedBatch]:
        """Some of calibration's batches, in a fixed random order."""
        return [_stored(self._calibration, index, True) for index in self._order[:count]]

    def first_half(self) -> list[SelectedBatch]:
        return self.sample(self._half)

    @property
    def has_room(self) -> bool:
        count = self._held_out.count
        return self._half + count < self._most and (self._bytes_left > 0 or not count)

    def offer(self, batch: Batch) -> bool:
        """Keeps a batch that the quantized model was given. Returns whether it is new."""
        key = content_key(batch)
        if key in self._calibration or not self._held_out.add(batch, key):
            return False
        self._bytes_left -= batch.size_in_bytes
        return True

    def streamed(self, batches: Iterable[Batch]) -> Iterator[SelectedBatch]:
        """Stores batches that take the place of the script's, and yields the distinct ones."""
        for batch in batches:
            if self._held_out.add(batch) and not self._held_out.is_truncated:
                yield _stored(self._held_out, len(self._held_out) - 1, False)

    def second_half(self) -> list[SelectedBatch]:
        selected = [_stored(self._held_out, index, False) for index in range(len(self._held_out))]
        for index in self._order[self._half :]:
            if self._half + len(selected) < self._most and self._bytes_left > 0:
                selected.append(_stored(self._calibration, index, True))
                self._bytes_left -= self._calibration.size(index)
                self._used += 1
        return selected

    @property
    def is_a_sample(self) -> bool:
        """Whether the script had more, or may have had."""
        return not self.has_room or self._held_out.is_truncated or self._used < self._calibration.count


def _stored(store: BatchStore, index: int, is_calibrated: bool) -> SelectedBatch:
    return SelectedBatch(partial(store.__getitem__, index), store.key(index), is_calibrated)


def own_share(selected: Sequence[SelectedBatch], ranks: RankGroup) -> list[SelectedBatch]:
    """A batch that several ranks hold is compared once, by the one that has the least to do."""
    holders: dict[bytes, list[int]] = {}
    for rank, keys in enumerate(ranks.gather([each.key for each in selected])):
        for key in keys:
            holders.setdefault(key, []).append(rank)
    loads, owners = [0] * ranks.size, {}
    for key, holding in sorted(holders.items(), key=lambda item: len(item[1])):
        owners[key] = owner = min(holding, key=loads.__getitem__)
        loads[owner] += 1
    return [each for each in selected if owners[each.key] == ranks.rank]
