"""Wraps a function that quantizes a model in place.

Nothing marks the end of a quantization: a script may call the function several times, on the model or on its
parts. So the calls add up to one conversion, which is reported when the model is next used.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from qdqlint.worker import capture
from qdqlint.worker.capture import Listener, calls
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calibration import calibration_of
from qdqlint.worker.capture.loaded_models import note_loaded
from qdqlint.worker.capture.loaders import follow_loader
from qdqlint.worker.capture.usercode import is_user_file, stack, user_location
from qdqlint.worker.capture.variables import Variables
from qdqlint.worker.capture.without_values import note_without_values
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place import language_models
from qdqlint.worker.flows.in_place.calibration import watching_calibration
from qdqlint.worker.flows.in_place.conversion import conversion_of
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import QuantizeCall
from qdqlint.worker.flows.in_place.snapshots import ModelSnapshot
from qdqlint.worker.flows.wrapping import attempt, call_paused

_MOST_BATCHES = 64
"""They only serve as inputs to compare on, so a long calibration or training need not be kept."""


class _AllCalls(dict[QuantizeCall, bool]):
    """The run's calls in their order, and whether each is part of a conversion that was reported."""


@dataclass(frozen=True)
class _CallsOnModule:
    """The calls that were given one module."""

    library: InPlaceLibrary
    calls: tuple[QuantizeCall, ...]


class _AwaitsRepair:
    """The run's fact about a model whose float weights the script has set aside for one."""


def wrap_entry_point(owner: Any, name: str, library: InPlaceLibrary) -> None:
    """Watches `owner.name`, whose first argument that is a module is the model that it quantizes."""
    capture.wrap_in_run(owner, name, partial(_quantizing, library))


def _quantizing(library: InPlaceLibrary, run: Listener, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        bound = inspect.signature(real).bind(*args, **kwargs)
    except TypeError:
        return real(*args, **kwargs)
    bound.apply_defaults()
    arguments, given, location = bound.arguments, dict(bound.arguments), user_location()
    model = _model_among(*arguments.values())
    if model is None:
        return real(*args, **kwargs)
    if empty := next((name for name, each in model.named_parameters() if each.is_meta), None):
        note_without_values(empty, location)
        return real(*args, **kwargs)

    run.progress("Quantizing")
    overrides = attempt(run, library.overrides, model, arguments, location)
    snapshot = attempt(run, ModelSnapshot, model, library.may_overwrite(arguments))
    call = QuantizeCall(library.flow, location, location, overrides or ())
    with (
        snapshot.spilling(run) if snapshot else contextlib.nullcontext(),
        watching_calibration(run, model, call) if library.calibrates else contextlib.nullcontext(),
    ):
        if any(arguments[name] is not value for name, value in given.items()):
            args, kwargs = bound.args, bound.kwargs
        result = call_paused(real, *args, **kwargs)
    if snapshot and overrides is not None and attempt(run, library.complete, call, arguments, snapshot):
        call.variables = attempt(run, _callers_variables) if library.repairs([call]) else None
        postpone(run, library, model, call)
    return result


def reporting_first(run: Listener, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for a function after which a model can no longer be compared, as one that packs it."""
    if (model := _model_among(*args, *kwargs.values())) is not None:
        calls.do_pending_work(model)
    return real(*args, **kwargs)


def noting_load(flow: str, run: Listener, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With its `flow`, a wrapper for a function that restores a model which was quantized elsewhere."""
    note_loaded(flow, _model_among(*args, *kwargs.values()), user_location())
    return call_paused(real, *args, **kwargs)


def _model_among(*values: object) -> nn.Module | None:
    return next((each for each in values if isinstance(each, nn.Module)), None)


def _callers_variables() -> Variables | None:
    frames = (frame for frame in stack(sys._getframe()) if is_user_file(frame.f_code.co_filename))
    return next((Variables.of(frame, follow_loader) for frame in frames), None)


def record_early_batches(model: nn.Module) -> None:
    """Keeps the inputs of a model, and of the models around it, while it is calibrated or trained."""

    def receive(module: nn.Module, batch: Batch) -> None:
        if (batches := capture.state().fact(module, BatchStore)) is not None and (run := capture.listener()):
            with run.recording():
                if kept := language_models.replayable(batch):
                    batches.add(kept)

    for owner in owners_of(model):
        if capture.state().fact(owner, BatchStore) is None:
            capture.state().remember(owner, batches := BatchStore())
            calls.watch_calls(owner, receive, partial(_has_room, batches))


def _has_room(batches: BatchStore) -> bool:
    return batches.count < _MOST_BATCHES


def owners_of(module: nn.Module) -> list[nn.Module]:
    """The module and the models in the script's variables that contain it, the largest first."""
    if hasattr(module, "generate"):
        return [module]
    frames = (frame for frame in stack(sys._getframe()) if is_user_file(frame.f_code.co_filename))
    values = [value for frame in frames for value in frame.f_locals.values()]
    models = {id(each): each for each in (*values, module) if issubclass(type(each), nn.Module)}
    owners = (each for each in models.values() if any(inner is module for inner in each.modules()))
    return sorted(owners, key=lambda each: -len(list(each.modules())))


def postpone(
    run: Listener, library: InPlaceLibrary, model: nn.Module, call: QuantizeCall, function: str | None = None
) -> None:
    """Adds a call to the model's conversion. A flow that needs a wrapper of its own calls this from it.

    `function` is what the script has called, if that is not the library's own.
    """
    capture.state().part(_AllCalls)[call] = False
    capture.state().remember(model, _CallsOnModule(library, (*_calls_on(model), call)))
    run.quantized_in_place(model, function or library.function, call.location)
    _report_later(run, library, owners_of(model))


def await_repair(model: nn.Module) -> None:
    capture.state().remember(model, _AwaitsRepair())


def postpone_repaired(run: Listener, model: nn.Module) -> None:
    """The model's conversion is reported anew. A copy that was made before the repair keeps its own."""
    state, owners = capture.state(), owners_of(model)
    state.forget(model, _AwaitsRepair)
    facts = {each: fact for each in owners[0].modules() if (fact := state.fact(each, _CallsOnModule))}
    made = {call for fact in facts.values() for call in fact.calls}
    renewed = {call: replace(call) for call in state.part(_AllCalls) if call in made}
    state.part(_AllCalls).update(dict.fromkeys(renewed.values(), False))
    for module, fact in facts.items():
        state.remember(module, replace(fact, calls=tuple(renewed[call] for call in fact.calls)))
    if facts:
        run.withdraw(owners)
        _report_later(run, next(iter(facts.values())).library, owners)


def _calls_on(module: nn.Module) -> tuple[QuantizeCall, ...]:
    fact = capture.state().fact(module, _CallsOnModule)
    return fact.calls if fact else ()


def _report_later(run: Listener, library: InPlaceLibrary, owners: list[nn.Module]) -> None:
    state = capture.state()
    for owner in owners:
        calls.before_next_call(owner, partial(_report, library))
    root = next((each for each in owners if state.fact(each, BatchStore)), owners[0])
    run.postpone(partial(_report, library, root), any(state.fact(x, _AwaitsRepair) for x in owners))
    run.progress("Running the script")


def _report(library: InPlaceLibrary, root: nn.Module) -> None:
    state, run = capture.state(), capture.listener()
    known = state.part(_AllCalls)
    found = [(name, call) for name, each in root.named_modules() for call in _calls_on(each)]
    if run and not all(known[call] for _, call in found):
        known.update((call, True) for _, call in found)
        order = {call: index for index, call in enumerate(known)}
        found.sort(key=lambda each: order[each[1]])
        if captured := attempt(run, conversion_of, library, root, found, calibration_of(root)):
            run.converted(captured)
