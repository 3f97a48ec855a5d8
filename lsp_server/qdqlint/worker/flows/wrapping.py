"""What the wrappers around every library's entry points do alike."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

from qdqlint.worker import capture
from qdqlint.worker.capture.conversion import CapturedConversion

T = TypeVar("T")


def wrap_optional(owner: Any, path: str, around: Callable[..., Any]) -> None:
    """`capture.wrap_in_run`, for a dotted name that only some releases have."""
    *parents, name = path.split(".")
    if hasattr(owner := reduce(lambda found, part: getattr(found, part, None), parents, owner), name):
        capture.wrap_in_run(owner, name, around)


def arguments_of(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """By the names of the parameters, with their defaults."""
    bound = inspect.signature(real).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def call_paused(real: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """What the library calls inside is not taken for a call of the script's."""
    with capture.paused():
        return real(*args, **kwargs)


def attempt(run: capture.Listener, work: Callable[..., T], *args: Any) -> T | None:
    """None if `work` fails. That is reported as our own fault, and the script goes on."""
    with run.guarded():
        return work(*args)
    return None


def report(run: capture.Listener, describe: Callable[[], CapturedConversion | None], **changes: Any) -> None:
    """Hands a conversion to the run, with `changes` to its fields, unless `describe` fails."""
    if captured := attempt(run, describe):
        run.converted(dataclasses.replace(captured, **changes))
