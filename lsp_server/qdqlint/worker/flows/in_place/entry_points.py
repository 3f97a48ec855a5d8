"""Wraps a function that quantizes a model in place.

Nothing marks the end of a quantization: a script may call the function several times, on the model or on its
parts. So the calls add up to one conversion, which is reported when the model is next used.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from qdqlint.worker import capture
from qdqlint.worker.capture import calls
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.usercode import is_user_file, stack, user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place import language
from qdqlint.worker.flows.in_place.conversion import conversion_of
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import QuantizeCall
from qdqlint.worker.flows.in_place.snapshots import ModelSnapshot
from qdqlint.worker.flows.wrapping import attempt, report

_MOST_BATCHES = 64
"""They only serve as inputs to compare on, so a long calibration or training need not be kept."""


class _AllCalls(dict[QuantizeCall, bool]):
    """The run's calls in their order, and whether each is part of a conversion that was reported."""

    is_calibrating = False


class _CallsOnModule(tuple[QuantizeCall, ...]):
    """The calls that were given one module."""


@dataclass(frozen=True)
class _EarlyBatches:
    """What a model was called with before it was quantized."""

    store: BatchStore = field(default_factory=BatchStore)

    def for_copy(self) -> _EarlyBatches:
        return _EarlyBatches(self.store.snapshot())


def wrap_entry_point(owner: Any, name: str, library: InPlaceLibrary) -> None:
    """The model is the function's first argument that is a module."""
    capture.wrap_in_run(owner, name, partial(_quantizing, library))


def _quantizing(
    library: InPlaceLibrary, run: capture.Listener, real: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    try:
        bound = inspect.signature(real).bind(*args, **kwargs)
    except TypeError:
        return real(*args, **kwargs)
    bound.apply_defaults()
    arguments, given, known = bound.arguments, dict(bound.arguments), capture.state().part(_AllCalls)
    model = next((each for each in arguments.values() if isinstance(each, nn.Module)), None)
    if model is None or known.is_calibrating or any(each.is_meta for each in model.parameters()):
        return real(*args, **kwargs)

    run.progress("Quantizing")
    overrides = attempt(run, library.overrides, model, arguments)
    snapshot = attempt(run, ModelSnapshot, model, library.overwrites_weights)
    if any(arguments[name] is not value for name, value in given.items()):
        args, kwargs = bound.args, bound.kwargs
    with contextlib.ExitStack() as during:
        if snapshot:
            during.enter_context(snapshot.spilling(run))
        if library.calibrates:
            record_early_batches(model)
            known.is_calibrating = True
            during.callback(setattr, known, "is_calibrating", False)
        else:
            during.enter_context(capture.paused())
        result = real(*args, **kwargs)
    if snapshot and overrides is not None:
        call = QuantizeCall(library.flow, user_location(), user_location(), overrides)
        if attempt(run, library.complete, call, arguments, snapshot):
            postpone(run, library, model, call)
    return result


def record_early_batches(model: nn.Module) -> None:
    """Keeps the inputs of a model, and of the models around it, while it is calibrated or trained."""

    def receive(module: nn.Module, batch: Batch) -> None:
        if (early := capture.state().fact(module, _EarlyBatches)) and (run := capture.listener()):
            with run.recording():
                if kept := language.replayable(batch):
                    early.store.add(kept)

    for owner in _owners(model):
        if not capture.state().fact(owner, _EarlyBatches):
            capture.state().remember(owner, early := _EarlyBatches())
            calls.watch_calls(owner, receive, partial(_has_room, early.store))


def _has_room(batches: BatchStore) -> bool:
    return batches.count < _MOST_BATCHES


def _owners(module: nn.Module) -> list[nn.Module]:
    """The module and the models in the script's variables that contain it, the largest first."""
    if hasattr(module, "generate"):
        return [module]
    frames = (frame for frame in stack(sys._getframe()) if is_user_file(frame.f_code.co_filename))
    values = [value for frame in frames for value in frame.f_locals.values()]
    models = {id(each): each for each in (*values, module) if issubclass(type(each), nn.Module)}
    owners = (each for each in models.values() if any(inner is module for inner in each.modules()))
    return sorted(owners, key=lambda each: -len(list(each.modules())))


def postpone(run: capture.Listener, library: InPlaceLibrary, model: nn.Module, call: QuantizeCall) -> None:
    """Adds a call to the model's conversion. For a flow that watches the library by itself, too."""
    state, owners = capture.state(), _owners(model)
    state.part(_AllCalls)[call] = False
    state.remember(model, _CallsOnModule((*(state.fact(model, _CallsOnModule) or ()), call)))
    for owner in owners:
        calls.before_next_call(owner, partial(_report, library))
    root = next((each for each in owners if _early_batches(each)), owners[0])
    run.postpone(partial(_report, library, root))
    run.progress("Running the script")


def _early_batches(model: nn.Module) -> BatchStore:
    return (capture.state().fact(model, _EarlyBatches) or _EarlyBatches()).store.snapshot()


def _report(library: InPlaceLibrary, root: nn.Module) -> None:
    state, run = capture.state(), capture.listener()
    known = state.part(_AllCalls)
    found = [
        (name, call) for name, each in root.named_modules() for call in state.fact(each, _CallsOnModule) or ()
    ]
    if run and not known.is_calibrating and not all(known[call] for _, call in found):
        known.update((call, True) for _, call in found)
        order = {call: index for index, call in enumerate(known)}
        found.sort(key=lambda each: order[each[1]])
        report(run, partial(conversion_of, library, root, found, _early_batches(root)))
