"""What one run has seen so far.

A wrapper deep inside a library is handed nothing by the run, so it asks `state()`. A process runs at most
one script, so its state is that run's. A warm worker forks for each run, which then starts with a copy of
what was found ahead of it, such as the gaps in preloaded libraries.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

T = TypeVar("T")


class RunState:
    """Holds two kinds of data, both looked up by their class.

    A *part* exists once in a run, such as the list of exports. A *fact* is about one of the user's objects,
    such as the line that built a module. Facts are kept here and not on the object, so that nothing of ours
    ends up in a checkpoint. A copy of the object inherits its facts; a fact with a `for_copy()` method gives
    the copy's own, or None for none.
    """

    def __init__(self) -> None:
        self._parts: dict[type, Any] = {}
        self._facts: dict[int, dict[type, Any]] = {}

    def part(self, kind: type[T]) -> T:
        """Made without arguments on first use."""
        found: T | None = self._parts.get(kind)
        return self._parts.setdefault(kind, kind()) if found is None else found

    def fact(self, owner: object, kind: type[T]) -> T | None:
        facts = self._facts.get(id(owner))
        return facts.get(kind) if facts else None

    def remember(self, owner: object, fact: object) -> None:
        """For as long as `owner` lives. It replaces an earlier fact of the same class."""
        if id(owner) not in self._facts:
            self._facts[id(owner)] = {}
            weakref.finalize(owner, self._facts.pop, id(owner), None).atexit = False
        self._facts[id(owner)][type(fact)] = fact

    def forget(self, owner: object, kind: type) -> None:
        self._facts.get(id(owner), {}).pop(kind, None)

    def copy_facts(self, original: object, duplicate: object) -> None:
        for fact in list(self._facts.get(id(original), {}).values()):
            if (inherited := fact.for_copy() if hasattr(fact, "for_copy") else fact) is not None:
                self.remember(duplicate, inherited)


_state = RunState()


def state() -> RunState:
    return _state
