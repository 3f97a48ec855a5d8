"""How a wrapper deep in a library reaches the job, if there is one that listens."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from qdqlint.report import Run

if TYPE_CHECKING:
    from qdqlint.worker.backends.trail import Trail
    from qdqlint.worker.capture.conversion import Conversion


class Listener(Protocol):
    def progress(self, message: str, fraction: float | None = None) -> None: ...

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        """Reports what the block raises as our own fault, and lets the script go on."""

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """The same for work that runs no model. It leaves the generators to the script's other threads."""

    def converted(self, conversion: Conversion) -> None: ...

    def postpone(self, report: Callable[[], None]) -> None:
        """A conversion has begun that the script may add to. `report` is called when the run ends."""

    def lowered(self, earlier: Sequence[Trail], trails: Sequence[Trail]) -> None:
        """A call into ExecuTorch has returned or raised, and `trails` go on from `earlier`."""

    def compared(self, run: Run) -> None:
        """The script has measured this itself, with `qdqlint.compare`."""


class _State(threading.local):
    deaf = False


_state = _State()
_listener: Listener | None = None


def attach(listener: Listener | None) -> None:
    global _listener
    _listener = listener


def current() -> Listener | None:
    return None if _state.deaf else _listener


@contextlib.contextmanager
def deaf() -> Iterator[None]:
    """For our own work, and for a library's calls to its own entry points."""
    before, _state.deaf = _state.deaf, True
    try:
        yield
    finally:
        _state.deaf = before


if hasattr(os, "register_at_fork"):
    # A data loader's workers must not speak on the job's channel.
    os.register_at_fork(after_in_child=lambda: attach(None))
