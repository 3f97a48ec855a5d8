"""Chooses the batches of one comparison. They stay in their stores, and are loaded one at a time."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

from qdqlint.worker.capture.batches import BatchStore, StoredBatch, content_key
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.tensors import Batch

_BYTES_PER_BATCH = 32 << 20
"""The compared batches may take this much on average, and there is always at least one."""


class LazyBatches(Sequence[Batch]):
    """Selected batches as a sequence that loads each one when it is asked for."""

    def __init__(self, selected: Sequence[StoredBatch]) -> None:
        self._selected = selected

    def __len__(self) -> int:
        return len(self._selected)

    def __getitem__(self, index: Any) -> Any:
        return self._selected[index].load()


class BatchSelection:
    """Chooses up to `most` batches for one conversion, or all of them for 0.

    For the layers, half are calibration's. The others are the first new ones that the script gives to the
    quantized model, or more of calibration's. For the output they are `called`, where there are any.
    """

    def __init__(self, calibration: BatchStore, most: int) -> None:
        self._calibration = calibration
        self._most = most or math.inf
        self.shuffled = random.Random(0).sample(calibration.stored, len(calibration))
        """Calibration's batches, in a fixed random order."""
        self.first_half = self.shuffled[: most // 2 if most else None]
        self._called: list[StoredBatch] = []
        self._held_out: list[StoredBatch] = []
        self.offered = BatchStore(most_bytes=math.inf)
        self._bytes_left = self._most * _BYTES_PER_BATCH - sum(each.size for each in self.first_half)
        self._half = self._used = len(self.first_half)

    @property
    def has_room(self) -> bool:
        return self._has_room_for_held_out or self._has_room_for_called

    @property
    def _has_room_for_held_out(self) -> bool:
        count = len(self._held_out)
        return self._half + count < self._most and (self._bytes_left > 0 or not count)

    @property
    def _has_room_for_called(self) -> bool:
        size = sum(each.size for each in self._called) if self._most < math.inf else 0
        return len(self._called) < self._most and size < self._most * _BYTES_PER_BATCH

    @property
    def called(self) -> list[StoredBatch]:
        """The first distinct batches that the quantized model was given.

        None where those are only some of many calibration batches: the layers' are as good a sample.
        """
        is_calibrated = all(x.key in self._calibration.keys and not x.batch.autocast for x in self._called)
        is_a_sample = not self._has_room_for_called and len(self._called) < self._calibration.count
        return [] if is_calibrated and is_a_sample else self._called

    def offer(self, batch: Batch) -> bool:
        """Keeps a batch that the quantized model was given. Returns whether it is of use."""
        key = content_key(batch)
        is_held_out = key not in self._calibration.keys and self._has_room_for_held_out
        kept = len(self.offered)
        if (
            not (is_held_out or self._has_room_for_called)
            or not self.offered.add(batch, key)
            or len(self.offered) == kept
        ):
            return False
        if self._has_room_for_called:
            self._called.append(self.offered.stored[-1])
        if is_held_out:
            self._held_out.append(self.offered.stored[-1])
            self._bytes_left -= batch.size_in_bytes
        return True

    def second_half(self) -> list[StoredBatch]:
        selected = list(self._held_out)
        for each in self.shuffled[self._half :]:
            if self._half + len(selected) < self._most and self._bytes_left > 0:
                selected.append(each)
                self._bytes_left -= each.size
                self._used += 1
        return selected

    @property
    def is_a_sample(self) -> bool:
        """Whether the script had more, or may have had."""
        is_full = not self._has_room_for_held_out or self.offered.is_truncated
        return is_full or self._used < self._calibration.count


def own_share(selected: Sequence[StoredBatch], ranks: RankGroup) -> list[StoredBatch]:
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
