"""Gives a script that sets no seed the same random numbers in a trial as in the run before it."""

from __future__ import annotations

import os
import random
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.usercode import is_user_file, stack

_NOT_SEEDED = "tempfile"
"""Its generator names files, so it must differ between runs."""


def seed_libraries(seed: int) -> None:
    """Seeds the global generators, and every one that would take its seed from the operating system."""
    entropy = _Entropy(seed)
    _seed_python(seed, entropy)
    when_imported("numpy.random", lambda module: _seed_numpy(module, seed, entropy))
    when_imported("torch", lambda torch: _seed_torch(torch, seed, entropy))


class _Entropy:
    """Stands in for the system's: no two draws of a run are alike, and the next run repeats them.

    Draws are counted by who asks. What a library draws while it is imported, which a warm worker has behind
    it, so does not shift the script's.
    """

    def __init__(self, seed: int) -> None:
        self._process = str(seed)
        self._forks = 0
        self._draws: Counter[tuple[str, ...]] = Counter()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._count_fork, after_in_child=self._enter_child)

    def bits(self, count: int) -> int:
        callers = _callers(sys._getframe(1))
        self._draws[callers] += 1
        return random.Random(repr((self._process, callers, self._draws[callers]))).getrandbits(count)

    def _count_fork(self) -> None:
        self._forks += 1

    def _enter_child(self) -> None:
        """The workers of a data loader must not draw alike."""
        self._process += f"/{self._forks}"
        random.seed(self._process)  # Python has just seeded it from the system.


def _callers(innermost: FrameType) -> tuple[str, ...]:
    """The functions up to the user's own. Without their lines, which an edit moves."""
    names = []
    for frame in stack(innermost):
        names.append(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}")
        if is_user_file(frame.f_code.co_filename):
            break
    return tuple(names)


def _seed_python(seed: int, entropy: _Entropy) -> None:
    def seeding(real: Callable[..., None], self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and not any(name.startswith(f"{_NOT_SEEDED}:") for name in _callers(sys._getframe())):
            a = entropy.bits(128)
        real(self, a, version)

    random.seed(seed)
    wrap(random.Random, "seed", seeding)
    random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]


def _seed_numpy(module: ModuleType, seed: int, entropy: _Entropy) -> None:
    module.seed(seed)
    # Every generator without a seed makes a `SeedSequence`, and that asks this function.
    wrap_if_present(module, "bit_generator.randbits", lambda _, count: entropy.bits(count))


def _seed_torch(torch: ModuleType, seed: int, entropy: _Entropy) -> None:
    def reseeding(_: Callable[[], int]) -> int:
        torch.manual_seed(drawn := entropy.bits(63))
        return drawn

    torch.manual_seed(seed)  # Every device's generator. One that is not in use yet takes it when it starts.
    wrap(torch, "seed", reseeding)
    wrap(torch.random, "seed", reseeding)
