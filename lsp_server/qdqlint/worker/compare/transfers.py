"""Copies small results off an accelerator many at a time, since each copy waits for the device to finish.

Code that needs such results is a `Computation`: a generator that yields tensors, and is sent their copies on
the host. Such functions have names like `adding` and `finding_masks`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Computation = Generator[Sequence[Tensor], Sequence[Tensor], T]

_MOST_HELD = 1 << 26
"""Elements of the tensors that waiting computations keep alive."""


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def at_once(steps: Computation[T]) -> T:
    try:
        asked = next(steps)
        while True:
            asked = steps.send(_to_host(asked))
    except StopIteration as stop:
        result: T = stop.value
        return result


class TransferQueue:
    """Runs many computations side by side, with one transfer for all that they ask for.

    On the CPU a computation runs to its end at once. Elsewhere it has ended when `finish` returns.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Computation[None], Sequence[Tensor]]] = []
        self._held = 0

    def start(self, steps: Computation[None], holds: int = 0) -> None:
        """`holds` is the number of tensor elements that the computation keeps alive while it waits."""
        self._advance(steps, None)
        self._held += holds if self._waiting else 0
        if self._held > _MOST_HELD:
            self.finish()

    def finish(self) -> None:
        while self._waiting:
            waiting, self._waiting, self._held = self._waiting, [], 0
            answers = iter(_to_host([tensor for _, asked in waiting for tensor in asked]))
            for steps, asked in waiting:
                self._advance(steps, [next(answers) for _ in asked])

    @torch.no_grad()
    def _advance(self, steps: Computation[None], answer: Any) -> None:
        try:
            asked = steps.send(answer)
            while all(map(is_on_host, asked)):
                asked = steps.send(asked)
        except StopIteration:
            return
        self._waiting.append((steps, asked))


def _to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With one transfer for each device and dtype."""
    copies = list(tensors)
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not is_on_host(tensor):
            alike[tensor.device, tensor.dtype].append(index)
    for indices in alike.values():
        joined = torch.cat([tensors[index].reshape(-1) for index in indices]).cpu()
        for index, part in zip(indices, joined.split([tensors[i].numel() for i in indices]), strict=True):
            copies[index] = part.view(tensors[index].shape).clone()
    return copies
