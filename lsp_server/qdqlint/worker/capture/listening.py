"""How a wrapper deep in a library tells the run what the script does."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from qdqlint.report import Conversion, Location
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.run_state import state

if TYPE_CHECKING:
    from qdqlint.worker.capture.conversion import CapturedConversion


class Listener(Protocol):
    """What a flow's wrappers may tell the current run. `listener()` returns it."""

    def progress(self, message: str, fraction: float | None = None) -> None: ...

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        """Reports what the block raises as our own fault, and lets the script go on."""

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """The same for work that runs no model. It leaves the generators to the script's other threads."""

    def converted(self, captured: CapturedConversion) -> None: ...

    def used(self, changes_results: bool) -> None:
        """The script has used a converted model, which may change the results."""

    def quantized_in_place(self, model: Any, function: str, location: Location | None) -> None:
        """The script's call of this function has changed the model, whose float weights are kept."""

    def postpone(self, report: Callable[[], None], awaits_repair: bool = False) -> None:
        """A conversion has begun that the script may add to. `report` is called when the run ends."""

    def withdraw(self, models: Sequence[object]) -> None:
        """These converted models have been repaired, and will be reported again."""

    def lowered(self, earlier: Sequence[Any], records: Sequence[Any]) -> None:
        """A call into ExecuTorch has returned or raised. The run hands both lists back to `backends`."""

    def compared(self, conversion: Conversion) -> None:
        """The script has measured this itself, with `qdqlint.compare`."""


class _Pause(threading.local):
    is_on = False


class _Listening:
    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.pause = _Pause()


def attach(run: Listener | None) -> None:
    state().part(_Listening).listener = run


def listener() -> Listener | None:
    """None outside a run, and while this thread has paused capturing."""
    listening = state().part(_Listening)
    return None if listening.pause.is_on else listening.listener


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For our own work, and for a library's calls to its own entry points."""
    pause = state().part(_Listening).pause
    before, pause.is_on = pause.is_on, True
    try:
        yield
    finally:
        pause.is_on = before


@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Like `paused`, for a function that runs the model in threads of its own."""
    listening = state().part(_Listening)
    run, listening.listener = listening.listener, None
    try:
        yield
    finally:
        listening.listener = run


def wrap_in_run(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Like `wrap`, but `around` gets the listener first, and is left out while there is none."""

    def listening(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return around(run, real, *args, **kwargs) if (run := listener()) else real(*args, **kwargs)

    wrap(owner, name, listening)


if hasattr(os, "register_at_fork"):
    # A data loader's workers must not speak on the run's channel.
    os.register_at_fork(after_in_child=lambda: attach(None))
