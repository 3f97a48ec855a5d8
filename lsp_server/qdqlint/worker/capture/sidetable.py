"""A table of one kind of fact in the run's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from qdqlint.worker.capture.run_state import state

V = TypeVar("V")


class SideTable(Generic[V]):
    def __init__(self, copied: Callable[[V], V | None] | None = None) -> None:
        class Entry:
            def __init__(self, value: V) -> None:
                self.value = value

            def for_copy(self) -> Any:
                inherited = copied(self.value) if copied and self.value is not None else None
                return None if inherited is None else Entry(inherited)

        self._entry = Entry

    def get(self, owner: object) -> V | None:
        entry = state().fact(owner, self._entry)
        return entry.value if entry else None

    def __setitem__(self, owner: object, value: V) -> None:
        state().remember(owner, self._entry(value))
