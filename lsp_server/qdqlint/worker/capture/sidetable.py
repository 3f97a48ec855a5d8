"""Facts about the user's modules, kept beside them: nothing of ours may end up in a checkpoint."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from qdqlint.worker.capture.patching import wrap

V = TypeVar("V")
_followers: list[Callable[[Any, Any], None]] = []


class SideTable(Generic[V]):
    """By identity, for as long as the object lives. `copied` gives the entry of a copy, or None for none."""

    def __init__(self, copied: Callable[[V], V | None] | None = None) -> None:
        self._entries: dict[int, V] = {}
        self._copied = copied
        if copied:
            _followers.append(self._follow)

    def get(self, owner: object) -> V | None:
        return self._entries.get(id(owner))

    def __setitem__(self, owner: object, value: V) -> None:
        if id(owner) not in self._entries:
            weakref.finalize(owner, self._entries.pop, id(owner), None).atexit = False
        self._entries[id(owner)] = value

    def _follow(self, original: object, duplicate: object) -> None:
        entry = self.get(original)
        if entry is not None and self._copied and (inherited := self._copied(entry)) is not None:
            self[duplicate] = inherited


def follow_copies(torch: Any) -> None:
    def copying(real: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        duplicate = real(original, *args, **kwargs)
        for follow in _followers:
            follow(original, duplicate)
        return duplicate

    wrap(copy, "_reconstruct", copying)
    wrap(torch.fx.GraphModule, "__deepcopy__", copying)
