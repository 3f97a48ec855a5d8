"""Follows layers that the script builds itself, and that quantize their weights when they are moved.

A script may move them one by one, before or after it puts them together. So they become a conversion only
when a model that holds them is called, or when the run ends.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from qdqlint.report import Location
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener, calls
from qdqlint.worker.capture.loaded_models import note_loaded
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.bitsandbytes import modules
from qdqlint.worker.flows.bitsandbytes.library import Bitsandbytes
from qdqlint.worker.flows.in_place.entry_points import owners_of, postpone
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, QuantizeCall
from qdqlint.worker.flows.in_place.snapshots import FloatState, float_state
from qdqlint.worker.flows.wrapping import attempt, call_paused


class Followed:
    """The run's fact about a layer that is part of a conversion already."""


@dataclass(frozen=True)
class _Moved:
    """The run's fact about a layer: the line that quantized it."""

    location: Location | None


class _Holders(weakref.WeakSet[nn.Module]):
    """The modules that have held layers which were not yet followed."""


def watch_layers(library: ModuleType) -> None:
    modules.register_stand_ins(library)
    capture.wrap_in_run(nn.Module, "_apply", _moving)
    capture.wrap_in_run(nn.Module, "_load_from_state_dict", _loading)
    nn.modules.module.register_module_module_registration_hook(_attaching)


def _new_layers(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if modules.is_layer(x) and not capture.state().fact(x, Followed)]


def _moving(run: Listener, real: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    layers = _new_layers(model)
    weights = {layer: layer.weight.data for layer in layers if not modules.is_packed(layer)}
    result = call_paused(real, model, *args, **kwargs)
    if quantized := list(filter(modules.is_quantized, layers)):
        with run.guarded():
            moved = _Moved(user_location())
            for layer in quantized:
                if layer in weights and modules.is_packed(layer):
                    modules.keep_float(layer, weights.pop(layer), layer.weight.device)
                    capture.state().remember(layer, moved)
                elif not capture.state().fact(layer, _Moved):
                    capture.state().remember(layer, moved)
            _await_call(model)
        run.postpone(partial(_convert_the_rest, model))
    return result


def _loading(run: Listener, real: Any, module: nn.Module, state: Any, prefix: str, *args: Any) -> Any:
    """Integers that are loaded into a layer have nothing to do with the weight that it had."""
    is_new = modules.is_layer(module) and not capture.state().fact(module, Followed)
    if is_new and f"{prefix}weight" in state and not state[f"{prefix}weight"].is_floating_point():
        capture.state().forget(module, FloatState)
    return real(module, state, prefix, *args)


def _attaching(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (run := capture.listener()) and child is not None and _new_layers(child):
        attempt(run, _await_call, parent)


def _await_call(module: nn.Module) -> None:
    for owner in owners_of(module):
        capture.state().part(_Holders).add(owner)
        calls.before_next_call(owner, _convert)


def _convert_the_rest(model: nn.Module) -> None:
    """The largest models first, which leaves nothing to their parts. `model` is only kept alive."""
    for each in sorted(capture.state().part(_Holders), key=lambda each: -len(list(each.modules()))):
        calls.do_pending_work(each)


def _convert(model: nn.Module) -> None:
    if run := capture.listener():
        attempt(run, _add_call, run, model)
        calls.do_pending_work(model)


def _add_call(run: Listener, model: nn.Module) -> None:
    state, library = capture.state(), Bitsandbytes()
    layers = list(filter(modules.is_quantized, _new_layers(model)))
    for layer in layers:
        state.remember(layer, Followed())
        if not modules.is_packed(layer):
            modules.keep_float(layer, layer.weight.data, layer.weight.device)
    moves = (moved.location for layer in reversed(layers) if (moved := state.fact(layer, _Moved)))
    location = next(moves, None) or user_location()
    if not all(float_state(layer).is_replaced for layer in layers):
        note_loaded(library.flow, model, location)
    elif layers:
        default = ModuleOverride(
            "global", "", location, lambda _, module: isinstance(module, modules.FloatLayer)
        )
        postpone(run, library, model, QuantizeCall("layers", location, location, [default]))
