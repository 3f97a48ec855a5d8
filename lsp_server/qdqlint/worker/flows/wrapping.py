"""What the wrappers around every library's entry points do alike."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any, TypeVar

from torch import nn

from qdqlint.report import Location
from qdqlint.worker import capture
from qdqlint.worker.capture.calibration import record_calibration
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.repairs import Repairable, biases_of, repairs_in
from qdqlint.worker.capture.usercode import user_location

T = TypeVar("T")
Describe = Callable[[nn.Module], CapturedConversion | None]


@dataclasses.dataclass(frozen=True)
class _Prepared:
    """The run's fact about a model that `prepare` has returned."""

    location: Location | None


def wrap_optional(owner: Any, path: str, around: Callable[..., Any]) -> None:
    """`capture.wrap_in_run`, for a dotted name that only some releases have."""
    *parents, name = path.split(".")
    if hasattr(owner := reduce(lambda found, part: getattr(found, part, None), parents, owner), name):
        capture.wrap_in_run(owner, name, around)


def arguments_of(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by the names of their parameters, with the defaults."""
    bound = inspect.signature(real).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def call_paused(real: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """What the library calls inside is not taken for a call of the script's."""
    with capture.paused():
        return real(*args, **kwargs)


def attempt(run: capture.Listener, work: Callable[..., T], *args: Any) -> T | None:
    """Returns None if `work` fails. That is reported as our own fault, and the script goes on."""
    with run.guarded():
        return work(*args)
    return None


def begin_calibration(run: capture.Listener, prepared: nn.Module, preparation: object | None) -> None:
    """Keeps what was read before `prepare` as a fact about its result, and records that model's batches."""
    if preparation:
        capture.state().remember(prepared, preparation)
        capture.state().remember(prepared, _Prepared(user_location()))
        record_calibration(prepared)
    run.progress("Calibrating")


def with_repairs(
    describe: Describe,
    prepared: nn.Module,
    keys: Collection[str],
    obstacle: Callable[[], str | None] = lambda: None,
) -> Describe:
    """Before a prepared model is converted. `keys` are the repairs that serve its flow."""
    fact, repairable = capture.state().fact(prepared, _Prepared), None
    # A library's function that both prepares and converts leaves no place for a repair.
    if fact and fact.location not in (None, user_location()):
        repairable = Repairable(keys, biases_of(prepared), fact.location, obstacle=obstacle)

    repaired = repairs_in(prepared)

    def described(converted: nn.Module) -> CapturedConversion | None:
        captured = describe(converted)
        return captured and dataclasses.replace(captured, repairable=repairable, repaired=repaired)

    return described


def converting(run: capture.Listener, begin: Callable[[], Describe], convert: Callable[[], T]) -> T:
    """Makes the script's call to `convert`, and hands the conversion to the run.

    `begin` keeps what the library is about to destroy, and returns how to describe the converted model.
    """
    run.progress("Converting")
    describe, converted = attempt(run, begin), call_paused(convert)
    if describe and (captured := attempt(run, describe, converted)):
        run.converted(captured)
    return converted
