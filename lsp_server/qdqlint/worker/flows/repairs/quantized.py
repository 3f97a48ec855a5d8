"""Wraps `repair_quantized`, which completes a conversion that `quantize_` has begun."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from qdqlint.worker import capture
from qdqlint.worker.flows.in_place import entry_points
from qdqlint.worker.flows.in_place.shared_copies import frozen_parameter, is_plain
from qdqlint.worker.flows.in_place.snapshots import float_state
from qdqlint.worker.flows.in_place.spill import NoRoomError, is_worth_spilling, spilled
from qdqlint.worker.flows.repairs.repair_call import RepairCall
from qdqlint.worker.flows.wrapping import attempt

_Parameters = dict[tuple[nn.Module, str], Tensor]


def announcing(run: capture.Listener, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`float_weights` comes before `quantize_`, and tells that the conversion will not end there."""
    for model in (each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)):
        entry_points.await_repair(model)
    return real(*args, **kwargs)


def repairing(run: capture.Listener, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (call := RepairCall.of(real, args, kwargs, batches_at=2)):
        return real(*args, **kwargs)
    model, given = call.model, call.arguments[1]
    floats = _parameters(model)

    def keep_floats(tree: Any) -> bool:
        """The first steps move scales between float parameters, and between the weights that `tree` holds."""
        float_of = getattr(tree, "float_of", lambda parameter: parameter)
        unchanged = set(map(id, given.values())) if isinstance(given, Mapping) else set()
        moved: dict[tuple[nn.Module, str], Tensor | None] = {}
        for (module, name), now in _parameters(model).items():
            if is_plain(now) and now is not floats.get((module, name)):
                floats[module, name], moved[module, name] = now, None
            elif (scaled := float_of(now)) is not now and id(scaled) not in unchanged:
                moved[module, name] = scaled
        for (module, name), value in moved.items():
            _set_float(module, name, value)
        return bool(moved)

    result = call.make(run, keep_floats)
    attempt(run, _keep_replaced, model, floats)
    entry_points.postpone_repaired(run, model)
    return result


def _parameters(model: nn.Module) -> _Parameters:
    return {(x, name): value for x in model.modules() for name, value in x.named_parameters(recurse=False)}


def _keep_replaced(model: nn.Module, floats: _Parameters) -> None:
    for (module, name), now in _parameters(model).items():
        before = floats.get((module, name), now)
        if before is not now and is_plain(before) and name not in float_state(module).parameters:
            _set_float(module, name, before)


def _set_float(module: nn.Module, name: str, value: Tensor | None) -> None:
    """None says that the module's own parameter is the float one."""
    state = float_state(module)
    parameters = {key: each for key, each in state.parameters.items() if key != name}
    if value is not None:
        with contextlib.suppress(NoRoomError):  # It then stays in memory.
            value = spilled(value) if is_worth_spilling(value) else value
        parameters[name] = frozen_parameter(value)
    capture.state().remember(module, replace(state, parameters=parameters))
