"""A `RankGroup` on a gloo group that torch does not register, so the script cannot see or end it."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store

T = TypeVar("T")
_TIMEOUT = timedelta(days=7)
"""Shards are uneven. The run's own time limit holds, and a rank that dies is noticed by other means."""


class GlooGroup:
    """Gathers picklable values among `members`, all of which must construct it together."""

    def __init__(self, store: Store, members: Sequence[int], rank: int) -> None:
        self.rank, self.size = members.index(rank), len(members)
        own = PrefixStore(f"gloo/{','.join(map(str, members))}", store)
        self._gloo: Any = ProcessGroupGloo(own, self.rank, self.size, _TIMEOUT) if members[1:] else None

    def gather(self, value: T) -> list[T]:
        if not self._gloo:
            return [value]
        data = pickle.dumps(value)
        lengths = [int(each) for each in self._all_gather(torch.tensor([len(data)], device="cpu"))]
        padded = torch.frombuffer(bytearray(data.ljust(max(lengths), b"\0")), dtype=torch.uint8)
        buffers = [bytearray(max(lengths)) for _ in lengths]
        self._all_gather(padded, [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers])
        return [pickle.loads(buffer) for buffer in buffers]  # It stops before the padding.

    def _all_gather(self, own: torch.Tensor, into: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
        into = into or [torch.empty_like(own) for _ in range(self.size)]
        self._gloo.allgather([into], [own]).wait()
        return into
